"""From `query . key` to what softmax sees: scale, softcap, ALiBi, mask, window.

`heads`, `rows` and `keys` broadcast against the tile, so it may lie either way round. Scores stay
in natural units: times log2(e), a mask's `finfo.min` would overflow and hide its key.
"""

import triton
import triton.language as tl

from sdpa._kernels.call import Call, View
from sdpa._kernels.sequences import Sequence
from sdpa._kernels.tiles import address
from sdpa._kernels.window import is_visible

HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def scale_and_cap(call: Call, products: tl.tensor) -> tl.tensor:
    scores = products * call.scale
    if call.softcap is not None:
        scores = call.softcap * _tanh(scores * (1 / call.softcap))
    return scores


@triton.jit
def grad_before_cap(call: Call, capped: tl.tensor, grad: tl.tensor) -> tl.tensor:
    if call.softcap is not None:
        tanh = capped * (1 / call.softcap)
        grad *= 1 - tanh * tanh
    return grad


@triton.jit
def bias_and_hide(
    call: Call,
    sequence: Sequence,
    scores: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    ON_EDGE: tl.constexpr,
) -> tl.tensor:
    if call.alibi_slopes is not None:
        slopes = tl.load(address(call.alibi_slopes, sequence.number, heads, 0))
        ahead = (keys - (rows + sequence.shift)).to(tl.float32) - call.window.diagonal
        scores -= slopes * tl.abs(ahead)
    if call.mask is not None:
        inside = (rows < sequence.rows) & (keys < sequence.keys)
        mask = tl.load(mask_address(call.mask, sequence, heads, rows, keys), inside, other=0)
        if mask.dtype.is_floating():
            scores += mask.to(tl.float32)
        else:
            scores = tl.where(mask != 0, scores, HIDDEN)
    if ON_EDGE:
        scores = tl.where(is_visible(call, sequence, rows, keys), scores, HIDDEN)
    return scores


@triton.jit
def mask_address(
    mask: View, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """A tile's pointers into the mask or its gradient."""
    return address(mask, sequence.number, heads, rows) + keys.to(tl.int64) * mask.column_stride


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the closed form cancels, and a large softcap would magnify its error."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))
