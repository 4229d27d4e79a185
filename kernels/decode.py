"""The forward pass for a few rows and many keys, where memory bandwidth is all that counts.

The query heads that share keys and values become rows of one tile, so those are read once. If that
leaves multiprocessors idle, the keys are split among programs and `combine` merges their parts.
"""

import triton
import triton.language as tl

from sdpa._kernels.call import Call, Combination, Results
from sdpa._kernels.forward import attend, finish, origin, store_rows
from sdpa._kernels.scores import HIDDEN
from sdpa._kernels.sequences import find_sequence
from sdpa._kernels.tiles import address, load_tile, program_place
from sdpa._kernels.window import share_of, walk_keys, without_masked_tiles

_SPLITS_PER_STEP = tl.constexpr(16)


@triton.jit
def decode(
    call: Call,
    key_descriptor: tl.tensor_descriptor | None,
    value_descriptor: tl.tensor_descriptor | None,
    results: Results,
    splits: int,
    tiles: int,
    GROUP: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """If split, `results` has a batch entry for each split of each of the query's."""
    piece, group, number = program_place(tiles * splits, call.heads // GROUP)
    band, split = piece % tiles, piece // tiles
    first = band * ROWS
    sequence = find_sequence(call, number)
    if first // GROUP >= sequence.rows:
        return
    folded = first + tl.arange(0, ROWS)
    heads, rows = group * GROUP + folded % GROUP, folded // GROUP
    walk = walk_keys(call, sequence, first // GROUP, tl.cdiv(first + ROWS, GROUP), KEYS)
    walk = share_of(without_masked_tiles(call, walk, sequence, group, band), split, splits)
    weighted, row_max, row_sum = attend(
        call,
        key_descriptor,
        value_descriptor,
        sequence,
        group * GROUP,
        heads,
        rows,
        walk,
        KEYS,
        SUMS_ROUNDED=False,
        ADDS_REMAINDERS=False,
    )
    if IS_SPLIT:
        part = sequence.query_batch * splits + split
        store_rows(results, sequence, part, heads, rows, weighted, row_max, row_sum)
    else:
        finish(call, results, sequence, heads, rows, weighted, row_max, row_sum)


@triton.jit
def combine(
    call: Combination, parts: Results, results: Results, splits: int, max_rows: int
) -> None:
    """One program for each row of each head."""
    row, head, number = program_place(max_rows, call.heads)
    sequence = find_sequence(call, number)
    if row >= sequence.rows:
        return
    place = sequence.first_row + row
    row_max, row_sum = tl.full((1,), HIDDEN, tl.float32), tl.zeros((1,), tl.float32)
    weighted = tl.zeros((1, parts.out.tile_width), tl.float32)
    for first in range(0, splits, _SPLITS_PER_STEP):
        split = first + tl.arange(0, _SPLITS_PER_STEP)
        part, present = sequence.query_batch * splits + split, split < splits
        part_max = tl.load(address(parts.row_max, part, head, place), present, other=HIDDEN)
        part_sum = tl.load(address(parts.row_sum, part, head, place), present, other=0.0)
        part_weighted = load_tile(parts.out, part, head, place, present)

        new_max = tl.maximum(row_max, tl.max(part_max, 0, keep_dims=True))
        rescale, shares = tl.exp(row_max - origin(new_max)), tl.exp(part_max - origin(new_max))
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(part_sum * shares, 0, keep_dims=True)
        weighted *= rescale[:, None]
        weighted += tl.sum(part_weighted * shares[:, None], 0, keep_dims=True)
    finish(call, results, sequence, head[None], row[None], weighted, row_max, row_sum)
