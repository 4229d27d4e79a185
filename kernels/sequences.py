"""Where a sequence's rows and keys lie, whether it is dense, packed, cached or paged.

The host cannot read the tables that say so. `locate_sequences` runs first and checks them all, so
the attention kernels can take its findings on trust.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sdpa._kernels.call import Call, Combination, Pages, Window
from sdpa._kernels.tiles import store_tile

PLACE_SIZE = tl.constexpr(6)  # The fields of Sequence from `query_batch` to `keys`.
_PAGES_PER_STEP = tl.constexpr(256)
_ROWS_PER_STEP = tl.constexpr(16)


class Sequence(NamedTuple):
    number: tl.tensor
    query_batch: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    key_batch: tl.tensor
    first_key: tl.tensor
    keys: tl.tensor
    shift: tl.tensor  # Row i sits at key i + shift.


class Tables(NamedTuple):
    """The operators' sequence tensors, contiguous, and the bounds that their values must keep."""

    cu_seqlens_q: tl.tensor | None
    cu_seqlens_k: tl.tensor | None
    key_starts: tl.tensor | None
    key_ends: tl.tensor | None
    cache_index: tl.tensor | None
    total_rows: int
    max_rows: int
    total_slots: int
    max_keys: int
    key_batches: int


@triton.jit
def find_sequence(call: Call | Combination, number: tl.tensor) -> Sequence:
    if call.places is None:
        query_batch, first_row, rows = number, 0, call.rows
        key_batch, first_key, keys = number, 0, call.keys
    else:
        place = call.places + number.to(tl.int64) * PLACE_SIZE
        query_batch, first_row, rows = tl.load(place), tl.load(place + 1), tl.load(place + 2)
        key_batch, first_key, keys = tl.load(place + 3), tl.load(place + 4), tl.load(place + 5)
    shift = keys - rows if call.window.bottom_right else 0
    return Sequence(number, query_batch, first_row, rows, key_batch, first_key, keys, shift)


@triton.jit
def keys_in_any_window(
    window: Window, rows: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where they begin and end."""
    shift = keys - rows if window.bottom_right else 0
    begin, end = 0, tl.where(rows > 0, keys, 0)
    if window.lowest is not None:
        begin = tl.minimum(tl.maximum(shift + window.lowest, 0), keys)
    if window.highest is not None:
        end = tl.minimum(tl.maximum(shift + rows + window.highest, 0), end)
    return begin, end


@triton.jit
def key_slots(
    call: Call, sequence: Sequence, keys: tl.tensor, present: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The batch entry (or page) of each key, and its row there."""
    batch, slots = sequence.key_batch, sequence.first_key + keys
    if call.pages is not None:
        table = call.pages.table + sequence.number.to(tl.int64) * call.pages.per_sequence
        batch = tl.load(table + slots // call.pages.size, present, other=0)
        slots = slots % call.pages.size
    return batch, slots


@triton.jit
def locate_sequences(
    tables: Tables,
    pages: Pages | None,
    window: Window,
    places: tl.tensor,
    by_row: tl.tuple,
    by_key: tl.tuple,
    heads: int,
    groups: int,
) -> None:
    """Writes each sequence's place. One with a bad index is left empty, and gets NaN in its rows of
    the Views `by_row`, which have `heads`, and in its slots of those `by_key`, which have `groups`.
    """
    number = tl.program_id(0)
    is_good = number >= 0

    query_batch, first_row, rows = number, 0, tables.total_rows
    if tables.cu_seqlens_q is not None:
        query_batch = 0
        first_row, rows, fits = _span(tables.cu_seqlens_q + number, tables.total_rows)
        is_good &= fits & (rows <= tables.max_rows)

    key_batch, first_slot, slots = number, 0, tables.total_slots
    if tables.cu_seqlens_k is not None:
        key_batch = 0
        if pages is None:
            first_slot, slots, fits = _span(tables.cu_seqlens_k + number, tables.total_slots)
        else:
            _, slots, fits = _span(tables.cu_seqlens_k + number, 2**31 - 1)
        is_good &= fits & (slots <= tables.total_slots)
    if tables.cache_index is not None:
        key_batch = tl.load(tables.cache_index + number)
        is_good &= (key_batch >= 0) & (key_batch < tables.key_batches)

    start = 0 if tables.key_starts is None else tl.load(tables.key_starts + number)
    end = slots if tables.key_ends is None else tl.load(tables.key_ends + number)
    is_good &= (start >= 0) & (start <= end) & (end <= slots)
    start, end = tl.where(is_good, start, 0), tl.where(is_good, end, 0)
    is_good &= end - start <= tables.max_keys
    if pages is not None:
        first, last = keys_in_any_window(window, rows, end - start)
        is_good &= (
            _count_bad_pages(pages, tables.key_batches, number, start + first, start + last) == 0
        )

    place = places + number.to(tl.int64) * PLACE_SIZE
    tl.store(place, query_batch)
    tl.store(place + 1, first_row)
    tl.store(place + 2, tl.where(is_good, rows, 0))
    tl.store(place + 3, key_batch)
    tl.store(place + 4, first_slot + start)
    tl.store(place + 5, tl.where(is_good, end - start, 0))
    if not is_good:
        _fill_with_nan(by_row, query_batch, heads, first_row, rows)
        _fill_with_nan(by_key, key_batch, groups, first_slot, slots)


@triton.jit
def _span(offsets: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The start and length of [offsets[0], offsets[1]) within [0, limit], and whether it fitted."""
    begin, end = tl.load(offsets), tl.load(offsets + 1)
    kept_begin = tl.minimum(tl.maximum(begin, 0), limit)
    kept_end = tl.minimum(tl.maximum(end, kept_begin), limit)
    return kept_begin, kept_end - kept_begin, (kept_begin == begin) & (kept_end == end)


@triton.jit
def _count_bad_pages(
    pages: Pages, limit: int, number: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tl.tensor:
    table = pages.table + number.to(tl.int64) * pages.per_sequence
    end_column = tl.where(start < end, tl.cdiv(end, pages.size), 0)
    count = 0
    for first in range(start // pages.size, end_column, _PAGES_PER_STEP):
        columns = first + tl.arange(0, _PAGES_PER_STEP)
        in_use = columns < end_column
        page = tl.load(table + columns, in_use, other=0)
        count += tl.sum((in_use & ((page < 0) | (page >= limit))).to(tl.int32))
    return count


@triton.jit
def _fill_with_nan(
    results: tl.tuple, batch: tl.tensor, heads: int, first_row: tl.tensor, count: tl.tensor
) -> None:
    for index in tl.static_range(len(results)):
        for head in range(heads):
            for first in range(0, count, _ROWS_PER_STEP):
                rows = first + tl.arange(0, _ROWS_PER_STEP)
                nan = tl.full((_ROWS_PER_STEP, 1), float("nan"), tl.float32)
                store_tile(results[index], batch, head, first_row + rows, rows < count, nan)
