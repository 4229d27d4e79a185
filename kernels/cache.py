"""The KV cache's operators, in one launch each: append, rotary and quantize.

They round as csrc/cpu/cache.cpp does. Tensors here are (batch, token, head, column), so the two
middle indices of a `View` are the other way round than in attention.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdpa._core.checks import LARGEST_BYTE
from sdpa._kernels import variants
from sdpa._kernels.call import View
from sdpa._kernels.describe import elements, matrices, power_of_two_above
from sdpa._kernels.tiles import address, load_tile, store_tile
from sdpa._ops.cache import BAD_LENGTH, Append

_TILE_ELEMENTS = 2048
_TALLEST_TILE = 64
_MOST_PROGRAMS = 1024  # For one sequence. In an append, each of them checks its pages.
_PAGES_AT_ONCE = tl.constexpr(256)
_BAD_LENGTH = tl.constexpr(BAD_LENGTH)
_LARGEST_INT8 = tl.constexpr(LARGEST_BYTE[torch.int8])
_SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)


def append(call: Append) -> Tensor:
    k, v, k_cache = call.k, call.v, call.k_cache
    sequences, tokens, key_heads, key_dim = k.shape
    _, _, value_heads, value_dim = v.shape
    entries, entry_size, _, _ = k_cache.shape
    ends = k.new_empty(sequences, dtype=torch.int32)
    programs, rows = _tiles(tokens * max(key_heads, value_heads), max(key_dim, value_dim))
    variants.launch(
        append_tokens, sequences * programs,
        matrices(k), matrices(_bytes(k_cache)), _elements(call.k_scales),
        matrices(v), matrices(_bytes(call.v_cache)), _elements(call.v_scales),
        _angles(call.rotary_cos), _angles(call.rotary_sin), _elements(call.block_table),
        call.cache_seqlens.contiguous(), _contiguous(call.cache_leftpad),
        _contiguous(call.cache_batch_idx), ends,
        tokens, entries, entry_size, *call.limits(), programs,
        KEY_HEADS=key_heads, VALUE_HEADS=value_heads, INTERLEAVED=call.interleaved,
        LARGEST=LARGEST_BYTE.get(k_cache.dtype), IS_LATENT=call.is_latent(), ROWS=rows,
    )  # fmt: skip
    return ends


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool, advance: bool
) -> Tensor:
    sequences, tokens, heads, dim = shape = x.shape
    out = x.new_empty(shape)
    programs, rows = _tiles(tokens * heads, dim)
    variants.launch(
        rotate_tokens, sequences * programs,
        matrices(x), matrices(out), _angles(cos), _angles(sin), positions.contiguous(),
        tokens, cos.shape[0], programs,
        HEADS=heads, INTERLEAVED=interleaved, ADVANCE=advance, ROWS=rows,
    )  # fmt: skip
    return out


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    sequences, tokens, heads, dim = shape = x.shape  # Or heads first: neither is a constant.
    values, scales = x.new_empty(shape, dtype=dtype), x.new_empty(shape[:3], dtype=torch.float32)
    programs, rows = _tiles(tokens * heads, dim)
    variants.launch(
        quantize_tokens, sequences * programs,
        matrices(x), matrices(_bytes(values)), scales, tokens, heads, programs,
        LARGEST=LARGEST_BYTE[dtype], ROWS=rows,
    )  # fmt: skip
    return values, scales


def _tiles(rows: int, dim: int) -> tuple[int, int]:
    """How many programs share a sequence's rows, and the height of their tiles."""
    height = max(1, min(_TILE_ELEMENTS // power_of_two_above(dim), _TALLEST_TILE))
    return min(-(-rows // height), _MOST_PROGRAMS), height


def _bytes(tensor: Tensor) -> Tensor:
    """Triton has no float8_e4m3fn before sm_89."""
    return tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _elements(tensor: Tensor | None) -> View | None:
    return None if tensor is None else elements(tensor)


def _angles(table: Tensor | None) -> View | None:
    return None if table is None or table.shape[1] == 0 else matrices(table)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class Rows(NamedTuple):
    """Where a tile lies in a (batch, token, head, column) tensor. A row is one head of a token."""

    batch: tl.tensor
    token: tl.tensor
    head: tl.tensor
    present: tl.tensor


@triton.jit
def append_tokens(
    k: View,
    k_cache: View,
    k_scales: View | None,
    v: View,
    v_cache: View,
    v_scales: View | None,
    cos: View | None,
    sin: View | None,
    pages: View | None,
    lengths: tl.tensor,
    starts: tl.tensor,
    batch_index: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    entry_size: tl.tensor,
    longest: tl.tensor,
    lookback: tl.tensor,
    programs: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LARGEST: tl.constexpr,
    IS_LATENT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sequence, program = tl.program_id(0) // programs, tl.program_id(0) % programs
    length = tl.load(lengths + sequence)
    start = 0 if starts is None else tl.load(starts + sequence)
    entry = sequence if batch_index is None else tl.load(batch_index + sequence)
    end = length + tokens
    is_good = (length >= 0) & (length <= longest) & (start >= 0) & (start <= end)
    if pages is None:
        is_good = is_good & (entry >= 0) & (entry < entries)
    elif is_good:
        first_needed = tl.maximum(start, end - lookback)
        is_good = _pages_exist(pages, sequence, first_needed, end, entries, entry_size)
    if program == 0:
        tl.store(ends + sequence, tl.where(is_good, end, _BAD_LENGTH))

    heads: tl.constexpr = KEY_HEADS if KEY_HEADS > VALUE_HEADS else VALUE_HEADS
    rows = tl.where(is_good, tokens * heads, 0)
    for first in range(program * ROWS, rows, programs * ROWS):
        source = _rows(sequence, first, tokens, KEY_HEADS, ROWS)
        target = _slots(source, length, start, entry, pages, entry_size)
        keys = _load_rotated(k, source, cos, sin, length + source.token, INTERLEAVED)
        scales = _write(k_cache, k_scales, target, keys, LARGEST)
        if IS_LATENT:
            tl.store(_address(v_scales, target), scales, target.present)
        else:
            tl.debug_barrier()  # Values may be a view of the keys, and are then written last.
            source = _rows(sequence, first, tokens, VALUE_HEADS, ROWS)
            target = _slots(source, length, start, entry, pages, entry_size)
            _write(v_cache, v_scales, target, _load(v, source), LARGEST)


@triton.jit
def rotate_tokens(
    x: View,
    out: View,
    cos: View | None,
    sin: View | None,
    positions: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    programs: tl.tensor,
    HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ADVANCE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sequence, program = tl.program_id(0) // programs, tl.program_id(0) % programs
    first_position = tl.load(positions + sequence).to(tl.int64)
    for first in range(program * ROWS, tokens * HEADS, programs * ROWS):
        rows = _rows(sequence, first, tokens, HEADS, ROWS)
        position = first_position + rows.token * (1 if ADVANCE else 0)
        in_tables = (position >= 0) & (position < table_rows)
        readable = Rows(rows.batch, rows.token, rows.head, rows.present & in_tables)
        tile = _load_rotated(x, readable, cos, sin, position, INTERLEAVED)
        nan = tl.full(tile.shape, float("nan"), tl.float32).to(tile.dtype)
        _store(out, rows, tl.where(in_tables[:, None], tile, nan))


@triton.jit
def quantize_tokens(
    x: View,
    values: View,
    scales: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    programs: tl.tensor,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sequence, program = tl.program_id(0) // programs, tl.program_id(0) % programs
    own_scales = scales + sequence.to(tl.int64) * tokens * heads
    for first in range(program * ROWS, tokens * heads, programs * ROWS):
        rows = _rows(sequence, first, tokens, heads, ROWS)
        tile, row_scales = _quantized(_load(x, rows), LARGEST)
        _store(values, rows, tile)
        tl.store(own_scales + first + tl.arange(0, ROWS), row_scales, rows.present)


@triton.jit
def _pages_exist(
    pages: View,
    sequence: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    entries: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    """Whether the table names a page of the cache for each slot from `start` up to `end`."""
    past_last = tl.where(start < end, (end - 1) // size + 1, 0)
    is_bad = tl.zeros([_PAGES_AT_ONCE], tl.int32)
    for first in range(start // size, past_last, _PAGES_AT_ONCE):
        index = first + tl.arange(0, _PAGES_AT_ONCE)
        page = tl.load(address(pages, sequence, index, 0), index < past_last, other=0)
        is_bad |= ((page < 0) | (page >= entries)).to(tl.int32)
    return tl.max(is_bad, 0) == 0


@triton.jit
def _rows(
    sequence: tl.tensor, first: tl.tensor, tokens: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr
) -> Rows:
    row = first + tl.arange(0, ROWS)
    return Rows(sequence, row // heads, row % heads, row < tokens * heads)


@triton.jit
def _slots(
    new: Rows,
    length: tl.tensor,
    start: tl.tensor,
    entry: tl.tensor,
    pages: View | None,
    page_size: tl.tensor,
) -> Rows:
    """Where new rows go in a cache. Those that fall in the left padding go nowhere."""
    slot = length + new.token
    present = new.present & (slot >= start)
    if pages is not None:
        entry = tl.load(address(pages, new.batch, slot // page_size, 0), present, other=0)
        slot %= page_size
    return Rows(entry, slot, new.head, present)


@triton.jit
def _load_rotated(
    x: View,
    rows: Rows,
    cos: View | None,
    sin: View | None,
    position: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    tile = _load(x, rows)
    if cos is not None:
        pairs: tl.constexpr = cos.width
        column = tl.arange(0, x.tile_width)
        if INTERLEAVED:
            pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
        else:
            pair, leads, partner = column % pairs, column < pairs, (column + pairs) % (2 * pairs)
        wide: tl.constexpr = tl.float64 if tile.dtype == tl.float64 else tl.float32
        turns = rows.present[:, None] & (column < 2 * pairs)[None, :]
        cosine = _gather(cos, address(cos, 0, 0, position), pair, turns).to(wide)
        sine = _gather(sin, address(sin, 0, 0, position), pair, turns).to(wide)
        own = tile.to(wide) * cosine
        other = _gather(x, _address(x, rows), partner, turns).to(wide) * sine
        turned = tl.where(leads[None, :], own - other, own + other)
        tile = tl.where(turns, turned.to(tile.dtype), tile)
    return tile


@triton.jit
def _write(
    cache: View,
    scales: View | None,
    rows: Rows,
    tile: tl.tensor,
    LARGEST: tl.constexpr,
) -> tl.tensor:
    """Returns the rows' scales, or 1 for a cache that has none."""
    row_scales = 1.0
    if scales is not None:
        tile, row_scales = _quantized(tile, LARGEST)
        tl.store(_address(scales, rows), row_scales, rows.present)
    _store(cache, rows, tile)
    return row_scales


@triton.jit
def _quantized(tile: tl.tensor, LARGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Bytes and scales. csrc/cpu/quantize.h explains these steps."""
    tile = tile.to(tl.float32)
    largest = _real(tl.max(_bits(tile) & 0x7FFFFFFF, 1))
    scale = tl.math.div_rn(largest, tl.full(largest.shape, LARGEST, tl.float32))
    scale = tl.where(scale < _SMALLEST_NORMAL, 0.0, scale)
    scale = tl.where(scale < float("inf"), scale, float("nan"))
    ratio = tl.where(scale[:, None] > 0, tl.math.div_rn(tile, scale[:, None]), 0.0)
    if LARGEST == _LARGEST_INT8:
        byte = _bits(ratio + 1.5 * 2**23)
    else:
        size = _bits(ratio) & 0x7FFFFFFF
        normal = (size - ((127 - 7) << 23) + 0x7FFFF + ((size >> 20) & 1)) >> 20
        subnormal = _bits(_real(size) + 2.0**14) & 0xF
        byte = ((_bits(ratio) >> 24) & 0x80) | tl.where(_real(size) < 2.0**-6, subnormal, normal)
    return byte.to(tl.int8), scale


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _real(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load(x: View, rows: Rows) -> tl.tensor:
    return load_tile(x, rows.batch, rows.token, rows.head, rows.present)


@triton.jit
def _store(x: View, rows: Rows, tile: tl.tensor) -> None:
    store_tile(x, rows.batch, rows.token, rows.head, rows.present, tile)


@triton.jit
def _gather(x: View, row_starts: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    pointers = row_starts[:, None] + columns.to(tl.int64)[None, :] * x.column_stride
    return tl.load(pointers, wanted, other=0)


@triton.jit
def _address(x: View, rows: Rows) -> tl.tensor:
    return address(x, rows.batch, rows.token, rows.head)
