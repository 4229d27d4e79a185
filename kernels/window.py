"""Which tiles a loop must visit, and which of them need masking.

Tiles that the window hides are skipped. *Inner* tiles are wholly visible, and their loop tests no
bounds. The *edge* tiles, before and after those, share a second loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sdpa._kernels.call import Call
from sdpa._kernels.sequences import Sequence


class Walk(NamedTuple):
    """Tiles [begin, end), of which [inner_begin, inner_end) are inner."""

    begin: tl.tensor
    inner_begin: tl.tensor
    inner_end: tl.tensor
    end: tl.tensor


@triton.jit
def is_visible(call: Call, sequence: Sequence, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    visible = keys < sequence.keys
    if call.window.lowest is not None:
        visible = visible & (keys >= rows + (sequence.shift + call.window.lowest))
    if call.window.highest is not None:
        visible = visible & (keys <= rows + (sequence.shift + call.window.highest))
    return visible


@triton.jit
def walk_keys(
    call: Call, sequence: Sequence, first_row: tl.tensor, end_row: tl.tensor, TILE: tl.constexpr
) -> Walk:
    """The key tiles that rows [first_row, end_row) see."""
    first, last = (
        first_row + sequence.shift,
        tl.minimum(end_row, sequence.rows) - 1 + sequence.shift,
    )
    any_begin, all_begin, all_end, any_end = 0, 0, sequence.keys, sequence.keys
    if call.window.lowest is not None:
        any_begin, all_begin = first + call.window.lowest, last + call.window.lowest
    if call.window.highest is not None:
        all_end, any_end = first + call.window.highest + 1, last + call.window.highest + 1
    return _in_tiles(any_begin, all_begin, all_end, any_end, sequence.keys, TILE)


@triton.jit
def walk_rows(
    call: Call, sequence: Sequence, first_key: tl.tensor, end_key: tl.tensor, TILE: tl.constexpr
) -> Walk:
    """The query tiles that see keys [first_key, end_key)."""
    first, last = (
        first_key - sequence.shift,
        tl.minimum(end_key, sequence.keys) - 1 - sequence.shift,
    )
    any_begin, all_begin, all_end, any_end = 0, 0, sequence.rows, sequence.rows
    if call.window.highest is not None:
        any_begin, all_begin = first - call.window.highest, last - call.window.highest
    if call.window.lowest is not None:
        all_end, any_end = first - call.window.lowest + 1, last - call.window.lowest + 1
    return _in_tiles(any_begin, all_begin, all_end, any_end, sequence.rows, TILE)


@triton.jit
def share_of(walk: Walk, part: tl.tensor, parts: tl.tensor) -> Walk:
    """One of `parts` even runs of a walk's tiles."""
    length = tl.cdiv(walk.end - walk.begin, parts)
    begin = tl.minimum(walk.begin + part * length, walk.end)
    return _ordered(begin, walk.inner_begin, walk.inner_end, tl.minimum(begin + length, walk.end))


@triton.jit
def count_tiles(walk: Walk, ON_EDGE: tl.constexpr) -> tl.tensor:
    inner = walk.inner_end - walk.inner_begin
    return walk.end - walk.begin - inner if ON_EDGE else inner


@triton.jit
def tile_at(walk: Walk, step: tl.tensor, ON_EDGE: tl.constexpr) -> tl.tensor:
    if ON_EDGE:
        tile = walk.begin + step
        tile += tl.where(tile < walk.inner_begin, 0, walk.inner_end - walk.inner_begin)
    else:
        tile = walk.inner_begin + step
    return tile


@triton.jit
def _in_tiles(
    any_begin: tl.tensor,
    all_begin: tl.tensor,
    all_end: tl.tensor,
    any_end: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> Walk:
    """From the range that any member of a tile sees, and the range that all of them see."""
    begin = _clamp(any_begin, 0, length)
    end = _clamp(any_end, begin, length)
    return _ordered(
        begin // TILE,
        tl.cdiv(_clamp(all_begin, 0, length), TILE),
        _clamp(all_end, 0, length) // TILE,
        tl.where(begin < end, tl.cdiv(end, TILE), begin // TILE),
    )


@triton.jit
def _ordered(
    begin: tl.tensor, inner_begin: tl.tensor, inner_end: tl.tensor, end: tl.tensor
) -> Walk:
    inner_begin = _clamp(inner_begin, begin, end)
    return Walk(begin, inner_begin, _clamp(inner_end, inner_begin, end), end)


@triton.jit
def _clamp(index: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, least), most)
