"""Which tiles a loop must visit, and which of them need masking.

Tiles that the window hides are skipped. *Inner* tiles are wholly visible, and their loop tests no
bounds. The *edge* tiles, before and after those, share a second loop. With a mask or a block mask,
a loop walks along a list of tiles instead, which tile_lists.py has made.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sdpa._kernels.call import Call
from sdpa._kernels.sequences import Sequence, keys_in_any_window

LIST_HEADER = tl.constexpr(2)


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
def is_read(call: Call, sequence: Sequence, keys: tl.tensor) -> tl.tensor:
    """Not so for slots past the sequence's end, nor for pages outside every row's window."""
    present = keys < sequence.keys
    if call.pages is not None:
        begin, end = keys_in_any_window(call.window, sequence.rows, sequence.keys)
        present = (keys >= begin) & (keys < end)
    return present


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
def for_each_head(walk: Walk, GROUP: tl.constexpr) -> Walk:
    """Its tile `t` is tile `t // GROUP` of the group's head `t % GROUP`."""
    return Walk(
        walk.begin * GROUP, walk.inner_begin * GROUP, walk.inner_end * GROUP, walk.end * GROUP
    )


@triton.jit
def without_masked_tiles(
    call: Call, walk: Walk, sequence: Sequence, group: tl.tensor, band: tl.tensor
) -> Walk:
    """If the call has lists, a walk over the entries of this band's."""
    if call.tile_lists is not None:
        header = sequence.number * call.tile_lists.sequence_stride
        header += group * call.tile_lists.group_stride + band * call.tile_lists.band_stride
        counts, first = call.tile_lists.entries + header, header + LIST_HEADER
        walk = Walk(first, first, first + tl.load(counts), first + tl.load(counts + 1))
    return walk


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
def tile_at(call: Call, walk: Walk, step: tl.tensor, ON_EDGE: tl.constexpr) -> tl.tensor:
    if ON_EDGE:
        tile = walk.begin + step
        tile += tl.where(tile < walk.inner_begin, 0, walk.inner_end - walk.inner_begin)
    else:
        tile = walk.inner_begin + step
    if call.tile_lists is not None:
        tile = tl.load(call.tile_lists.entries + tile)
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
