"""The dropout pattern of docs/ops.md, which every backend shares."""

import triton
import triton.language as tl

from sdpa._kernels.call import Dropout
from sdpa._kernels.sequences import Sequence

KEYS_PER_BLOCK = tl.constexpr(8)  # One run of Philox gives four words of two 16-bit numbers.
_ROUNDS = tl.constexpr(7)


@triton.jit
def kept_weights(
    dropout: Dropout,
    sequence: Sequence,
    heads: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """(rows, KEYS), for a column of `rows` and a `first_key` that is a multiple of eight."""
    first_block = first_key // KEYS_PER_BLOCK
    if dropout.first_lane == 0:
        blocks = first_block + tl.arange(0, KEYS // KEYS_PER_BLOCK)[None, :]
        word0, word1, word2, word3 = _philox(dropout, sequence, heads, rows, blocks)
        words = tl.interleave(tl.interleave(word0, word2), tl.interleave(word1, word3))
        numbers = tl.interleave(words & 0xFFFF, words >> 16)
    else:  # The tile straddles blocks, so each key runs Philox for itself.
        lanes = dropout.first_lane + tl.arange(0, KEYS)[None, :]
        blocks = first_block + lanes // KEYS_PER_BLOCK
        word0, word1, word2, word3 = _philox(dropout, sequence, heads, rows, blocks)
        is_odd_word = lanes & 2 != 0
        words = tl.where(
            lanes & 4 != 0, tl.where(is_odd_word, word3, word2), tl.where(is_odd_word, word1, word0)
        )
        numbers = tl.where(lanes & 1 != 0, words >> 16, words & 0xFFFF)
    return numbers.to(tl.int32) >= dropout.threshold


@triton.jit
def _philox(
    dropout: Dropout, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, blocks: tl.tensor
) -> tl.tuple:
    return tl.philox(
        tl.load(dropout.seed),
        _word(blocks, dropout.first_block),
        _word(rows, dropout.row_offset),
        _word(heads, dropout.head_offset),
        _word(sequence.number, dropout.batch_offset),
        _ROUNDS,
    )


@triton.jit
def _word(index: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return (tl.cast(index, tl.int64) + offset).to(tl.uint32)
