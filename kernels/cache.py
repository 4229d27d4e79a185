"""The KV cache's operators, in one launch each: append, rotary and quantize.

They round as csrc/cpu/cache.cpp does. A decode step is bound by the host, so a tensor reaches a
kernel in the form that Triton reads fastest: a plain tuple of itself and its strides.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdpa._core.checks import LARGEST_BYTE
from sdpa._ops.cache import BAD_LENGTH, Append

_TILE_ELEMENTS = 2048
_TALLEST_TILE = 64
_MOST_PROGRAMS = 1024  # For one sequence. In an append, each of them checks its pages.
_PAGES_AT_ONCE = tl.constexpr(256)
_BAD_LENGTH = tl.constexpr(BAD_LENGTH)
_LARGEST_INT8 = tl.constexpr(LARGEST_BYTE[torch.int8])
_SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)


def append(call: Append) -> Tensor:
    k, v, k_cache, table, cos = call.k, call.v, call.k_cache, call.block_table, call.rotary_cos
    sequences, tokens, key_heads, key_dim = k.shape
    _, _, value_heads, value_dim = v.shape
    entries, entry_size, _, _ = k_cache.shape
    ends = k.new_empty(sequences, dtype=torch.int32)
    programs, rows, width = _tiles(tokens * max(key_heads, value_heads), max(key_dim, value_dim))
    append_tokens[sequences, programs](
        _strided(k), _strided(_bytes(k_cache)), _strided(call.k_scales),
        _strided(v), _strided(_bytes(call.v_cache)), _strided(call.v_scales),
        _strided(cos), _strided(call.rotary_sin), _strided(table),
        call.cache_seqlens.contiguous(), _contiguous(call.cache_leftpad),
        _contiguous(call.cache_batch_idx), ends,
        tokens, entries, entry_size, *call.limits(),
        key_heads, key_dim, value_heads, value_dim, 0 if cos is None else cos.shape[1],
        call.interleaved, LARGEST_BYTE.get(k_cache.dtype), call.is_latent(), rows, width,
        enable_fp_fusion=False,
    )  # fmt: skip
    return ends


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool, advance: bool
) -> Tensor:
    sequences, tokens, heads, dim = shape = x.shape
    out = x.new_empty(shape)
    programs, rows, width = _tiles(tokens * heads, dim)
    rotate_tokens[sequences, programs](
        _strided(x), _strided(out), _strided(cos), _strided(sin), positions.contiguous(),
        tokens, *cos.shape, heads, dim, interleaved, advance, rows, width,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    sequences, tokens, heads, dim = shape = x.shape  # Or heads first: neither is a constant.
    values, scales = x.new_empty(shape, dtype=dtype), x.new_empty(shape[:3], dtype=torch.float32)
    programs, rows, width = _tiles(tokens * heads, dim)
    quantize_tokens[sequences, programs](
        _strided(x), _strided(_bytes(values)), scales, tokens, heads,
        dim, LARGEST_BYTE[dtype], rows, width, enable_fp_fusion=False,
    )  # fmt: skip
    return values, scales


def _tiles(rows: int, dim: int) -> tuple[int, int, int]:
    """How many programs share a sequence's rows, and the height and width of their tiles."""
    width = 1 << (dim - 1).bit_length()
    height = max(1, min(_TILE_ELEMENTS // width, _TALLEST_TILE))
    return min(-(-rows // height), _MOST_PROGRAMS), height, width


def _bytes(tensor: Tensor) -> Tensor:
    """Triton has no float8_e4m3fn before sm_89."""
    return tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class Rows(NamedTuple):
    """Where a tile lies in a (batch, token, head, column) tensor. A row is one head of a token."""

    batch: tl.tensor
    token: tl.tensor
    head: tl.tensor
    present: tl.tensor


# What changes from step to step must not compile another kernel.
@triton.jit(
    do_not_specialize=["tokens", "entries", "entry_size", "longest", "lookback"],
    do_not_specialize_on_alignment=["lengths", "starts", "batch_index"],
)
def append_tokens(
    k: tl.tuple,
    k_cache: tl.tuple,
    k_scales: tl.tuple,
    v: tl.tuple,
    v_cache: tl.tuple,
    v_scales: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    pages: tl.tuple,
    lengths: tl.tensor,
    starts: tl.tensor,
    batch_index: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    entry_size: tl.tensor,
    longest: tl.tensor,
    lookback: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LARGEST: tl.constexpr,
    IS_LATENT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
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
    if tl.program_id(1) == 0:
        tl.store(ends + sequence, tl.where(is_good, end, _BAD_LENGTH))

    heads: tl.constexpr = KEY_HEADS if KEY_HEADS > VALUE_HEADS else VALUE_HEADS
    rows = tl.where(is_good, tokens * heads, 0)
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        source = _rows(sequence, first, tokens, KEY_HEADS, ROWS)
        target = _slots(source, length, start, entry, pages, entry_size)
        keys = _load_rotated(
            k, source, cos, sin, length + source.token, KEY_DIM, PAIRS, INTERLEAVED, WIDTH
        )
        scales = _write(k_cache, k_scales, target, keys, KEY_DIM, LARGEST)
        if IS_LATENT:
            tl.store(_address(v_scales, target), scales, target.present)
        else:
            tl.debug_barrier()  # Values may be a view of the keys, and are then written last.
            source = _rows(sequence, first, tokens, VALUE_HEADS, ROWS)
            target = _slots(source, length, start, entry, pages, entry_size)
            values = _load(v, source, tl.arange(0, WIDTH), VALUE_DIM)
            _write(v_cache, v_scales, target, values, VALUE_DIM, LARGEST)


@triton.jit(
    do_not_specialize=["tokens", "table_rows"], do_not_specialize_on_alignment=["positions"]
)
def rotate_tokens(
    x: tl.tuple,
    out: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ADVANCE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    first_position = tl.load(positions + sequence).to(tl.int64)
    for first in range(tl.program_id(1) * ROWS, tokens * HEADS, tl.num_programs(1) * ROWS):
        rows = _rows(sequence, first, tokens, HEADS, ROWS)
        position = first_position + rows.token * (1 if ADVANCE else 0)
        in_tables = (position >= 0) & (position < table_rows)
        readable = Rows(rows.batch, rows.token, rows.head, rows.present & in_tables)
        tile = _load_rotated(x, readable, cos, sin, position, DIM, PAIRS, INTERLEAVED, WIDTH)
        nan = tl.full(tile.shape, float("nan"), tl.float32).to(tile.dtype)
        _store(out, rows, tl.where(in_tables[:, None], tile, nan), DIM)


@triton.jit(do_not_specialize=["tokens", "heads"])
def quantize_tokens(
    x: tl.tuple,
    values: tl.tuple,
    scales: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    own_scales = scales + sequence.to(tl.int64) * tokens * heads
    for first in range(tl.program_id(1) * ROWS, tokens * heads, tl.num_programs(1) * ROWS):
        rows = _rows(sequence, first, tokens, heads, ROWS)
        tile, row_scales = _quantized(_load(x, rows, tl.arange(0, WIDTH), DIM), LARGEST)
        _store(values, rows, tile, DIM)
        tl.store(own_scales + first + tl.arange(0, ROWS), row_scales, rows.present)


@triton.jit
def _pages_exist(
    pages: tl.tuple,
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
        page = tl.load(_cell(pages, sequence, index), index < past_last, other=0)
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
    pages: tl.tuple,
    page_size: tl.tensor,
) -> Rows:
    """Where new rows go in a cache. Those that fall in the left padding go nowhere."""
    slot = length + new.token
    present = new.present & (slot >= start)
    if pages is not None:
        entry = tl.load(_cell(pages, new.batch, slot // page_size), present, other=0)
        slot %= page_size
    return Rows(entry, slot, new.head, present)


@triton.jit
def _load_rotated(
    x: tl.tuple,
    rows: Rows,
    cos: tl.tuple,
    sin: tl.tuple,
    position: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, WIDTH)
    tile = _load(x, rows, column, DIM)
    if PAIRS > 0:
        if INTERLEAVED:
            pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
        else:
            pair, leads, partner = column % PAIRS, column < PAIRS, (column + PAIRS) % (2 * PAIRS)
        wide: tl.constexpr = tl.float64 if tile.dtype == tl.float64 else tl.float32
        turns = rows.present[:, None] & (column < 2 * PAIRS)[None, :]
        cosine = tl.load(_cell(cos, position[:, None], pair[None, :]), turns, other=0).to(wide)
        sine = tl.load(_cell(sin, position[:, None], pair[None, :]), turns, other=0).to(wide)
        own, other = tile.to(wide) * cosine, _load(x, rows, partner, DIM).to(wide) * sine
        turned = tl.where(leads[None, :], own - other, own + other)
        tile = tl.where(turns, turned.to(tile.dtype), tile)
    return tile


@triton.jit
def _write(
    cache: tl.tuple,
    scales: tl.tuple,
    rows: Rows,
    tile: tl.tensor,
    DIM: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tensor:
    """Returns the rows' scales, or 1 for a cache that has none."""
    row_scales = 1.0
    if scales is not None:
        tile, row_scales = _quantized(tile, LARGEST)
        tl.store(_address(scales, rows), row_scales, rows.present)
    _store(cache, rows, tile, DIM)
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
def _load(x: tl.tuple, rows: Rows, column: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    pointers = _address(x, rows)[:, None] + column.to(tl.int64)[None, :] * x[4]
    return tl.load(pointers, rows.present[:, None] & (column < DIM)[None, :], other=0)


@triton.jit
def _store(x: tl.tuple, rows: Rows, tile: tl.tensor, DIM: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])
    pointers = _address(x, rows)[:, None] + column.to(tl.int64)[None, :] * x[4]
    tl.store(pointers, tile, rows.present[:, None] & (column < DIM)[None, :])


@triton.jit
def _address(x: tl.tuple, rows: Rows) -> tl.tensor:
    return _cell(x, rows.batch, rows.token) + rows.head.to(tl.int64) * x[3]


@triton.jit
def _cell(x: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The address at the first two indices."""
    return x[0] + row.to(tl.int64) * x[1] + column.to(tl.int64) * x[2]
