"""Turns a checked `Problem` into the tuples that the kernels read."""

import math
from functools import cache

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sdpa._core.derivative import Tensors
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._kernels.call import (
    ALIGNMENT,
    Blocks,
    Call,
    Dropout,
    Pages,
    Tangents,
    View,
    Window,
    view_of,
)
from sdpa._kernels.configs import HEAD_DIMS, MOST_DECODE_ROWS
from sdpa._kernels.dropout import KEYS_PER_BLOCK
from sdpa._kernels.operands import as_int32
from sdpa._kernels.sequences import Tables
from sdpa._kernels.translation import translate
from sdpa._kernels.variants import constant
from sdpa._ops.checks import Programs

SMALLEST_TILE = 16  # that `tl.dot` takes
# Lengths are at most half of this, so a window clamped to it hides the same keys within int32.
_FARTHEST = 2**30
_WIDEST_TILE = 512
_ONE, _YES, _NO = map(tl.constexpr, (1, True, False))


def power_of_two_above(size: int) -> int:
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def matrices(tensor: Tensor) -> View:
    """Of a tensor of four dimensions, or of the last two, that is read or written in whole rows."""
    batch, head, row, column = (0, 0, *tensor.stride())[-4:]
    width, tile_width = _widths(tensor.shape[-1])
    is_aligned = _alignment(tensor, batch, head, row, column)
    return view_of((tensor, batch, head, row, column, width, tile_width, is_aligned))


@cache
def _widths(width: int) -> tuple[tl.constexpr, tl.constexpr]:
    return tl.constexpr(width), tl.constexpr(power_of_two_above(width))


def _alignment(tensor: Tensor, batch: int, head: int, row: int, column: int) -> tl.constexpr:
    outer = row if column == 1 else column if row == 1 else 1
    return _NO if (tensor.data_ptr() | batch | head | outer) % ALIGNMENT else _YES


def elements(tensor: Tensor) -> View:
    """Of a tensor of up to four dimensions. Those that it lacks come last, and broadcast."""
    batch, head, row, column = (*tensor.stride(), 0, 0, 0)[:4]
    return view_of((tensor, batch, head, row, column, _ONE, _ONE, _NO))


def over_scores(tensor: Tensor, problem: Problem) -> View:
    """Of a mask or its gradient."""
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    strides = [
        0 if size == 1 else stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    # Decode meets every length in turn, so it would only compile a second kernel.
    may_align = problem.query.shape[2] > MOST_DECODE_ROWS and problem.key.shape[2] % ALIGNMENT == 0
    batch, head, row, column = strides
    is_aligned = _alignment(tensor, *strides) if may_align else _NO
    return View(tensor, batch, head, row, column, _ONE, _ONE, is_aligned)


def describe(problem: Problem, programs: Programs, places: Tensor | None, gpu: GpuFacts) -> Call:
    query, key, value = problem.query, problem.key, problem.value
    (_, heads, rows, dim), (_, key_heads, keys, _) = query.shape, key.shape
    assert problem.scale is not None
    # Three TF32 products on NVIDIA's tensor cores come within rounding of one in float32.
    splits_float32 = query.dtype == torch.float32 and gpu.capability > 0
    is_float8 = key.dtype == torch.float8_e4m3fn
    if is_float8:
        key, value = key.view(torch.int8), value.view(torch.int8)
    query_tail = key_tail = None
    if dim > _WIDEST_TILE:
        sizes = _WIDEST_TILE, dim - _WIDEST_TILE
        query, query_tail = query.split_with_sizes(sizes, 3)
        key, key_tail = key.split_with_sizes(sizes, 3)
    values_are_keys = dim > HEAD_DIMS[-1] and _is_same(key, value) and _has_one_scale(problem)
    operands, score_mod, mask_mod, score_mod_gradient = translate(problem, programs)
    return Call(
        query=matrices(query),
        key=matrices(key),
        value=matrices(value),
        query_tail=None if query_tail is None else matrices(query_tail),
        key_tail=None if key_tail is None else matrices(key_tail),
        key_scales=_scales(problem.key_scales, key),
        value_scales=_scales(problem.value_scales, value),
        heads=heads,
        heads_per_key=heads // key_heads,
        heads_per_value=heads // value.shape[1],
        rows=rows,
        keys=keys,
        places=places,
        pages=describe_pages(problem),
        scale=float(problem.scale),
        softcap=float(problem.softcap) or None,
        alibi_slopes=None if problem.alibi_slopes is None else _per_head(problem.alibi_slopes),
        mask=None if problem.mask is None else over_scores(problem.mask, problem),
        window=describe_window(problem),
        sinks=None if problem.sinks is None else _per_head(problem.sinks[None]),
        dropout=_dropout(problem),
        blocks=_blocks(problem),
        tile_lists=None,  # They depend on each kernel's tiles.
        operands=operands,
        score_mod=score_mod,
        mask_mod=mask_mod,
        score_mod_gradient=score_mod_gradient,
        values_are_keys=_YES if values_are_keys else _NO,
        is_float8=_YES if is_float8 else _NO,
        precision=constant("tf32x3" if splits_float32 else "ieee"),
    )


def _is_same(one: Tensor, other: Tensor) -> bool:
    has_same_layout = one.shape == other.shape and one.stride() == other.stride()
    return has_same_layout and one.data_ptr() == other.data_ptr()


def _has_one_scale(problem: Problem) -> bool:
    key_scales, value_scales = problem.key_scales, problem.value_scales
    return key_scales is None or value_scales is None or _is_same(key_scales, value_scales)


def takes_descriptors(call: Call) -> bool:
    """Whether Hopper's tensor memory accelerator can load the keys and values."""
    if call.places is not None or call.key_scales is not None:
        return False
    return all(
        view.is_aligned.value
        and view.column_stride == 1
        and view.data.numel() > 0
        and min(view.data.stride()) > 0
        and view.tile_width.value <= HEAD_DIMS[-1]
        for view in (call.key, call.value)
    )


def descriptor(view: View, keys: int) -> TensorDescriptor:
    """For tiles of so many keys. It loads zeros from beyond the last key and the last column."""
    return TensorDescriptor.from_tensor(view.data, [1, 1, keys, view.tile_width.value])


def describe_tangents(problem: Problem, tangents: Tensors) -> Tangents:
    *inputs, mask, sinks, slopes = tangents
    query, key, value = [x if x is None else matrices(x.to(problem.query.dtype)) for x in inputs]
    return Tangents(
        *(query, key, value),
        mask=None if mask is None else over_scores(mask, problem),
        sinks=None if sinks is None else _per_head(sinks[None]),
        alibi_slopes=None if slopes is None else _per_head(slopes),
    )


def describe_tables(problem: Problem) -> Tables:
    return Tables(
        cu_seqlens_q=_contiguous(problem.cu_seqlens_q),
        cu_seqlens_k=_contiguous(problem.cu_seqlens_k),
        key_starts=_contiguous(problem.key_starts),
        key_ends=_contiguous(problem.key_ends),
        cache_index=_contiguous(problem.cache_index),
        total_rows=problem.query.shape[2],
        max_rows=most_rows(problem),
        total_slots=total_slots(problem),
        max_keys=most_keys(problem),
        key_batches=problem.key.shape[0],
    )


def most_rows(problem: Problem) -> int:
    rows = problem.query.shape[2]
    return rows if problem.cu_seqlens_q is None else min(problem.max_rows or rows, rows)


def most_keys(problem: Problem) -> int:
    slots = total_slots(problem)
    return slots if problem.cu_seqlens_k is None else min(problem.max_keys or slots, slots)


def total_slots(problem: Problem) -> int:
    table = problem.block_table
    return problem.key.shape[2] * (1 if table is None else table.shape[1])


def describe_pages(problem: Problem) -> Pages | None:
    table = problem.block_table
    if table is None:
        return None
    return Pages(table.contiguous(), table.shape[1], constant(problem.key.shape[2] or 1))


def _scales(scales: Tensor | None, tensor: Tensor) -> View | None:
    return None if scales is None else elements(scales.expand(tensor.shape[:3]))


def _contiguous(table: Tensor | None) -> Tensor | None:
    return None if table is None else table.contiguous()


def describe_window(problem: Problem) -> Window:
    left, right, diagonal = problem.window_left, problem.window_right, problem.diagonal
    lowest = None if left == UNBOUNDED else _within_reach(diagonal - left)
    highest = None if right == UNBOUNDED else _within_reach(diagonal + right)
    return Window(lowest, highest, float(diagonal), _YES if problem.bottom_right else _NO)


def _within_reach(offset: int) -> int:
    return max(-_FARTHEST, min(offset, _FARTHEST))


def _per_head(tensor: Tensor) -> View:
    """Of a (sequences or 1, heads) tensor."""
    view = elements(tensor)
    return view if len(tensor) > 1 else view._replace(batch_stride=0)


def _blocks(problem: Problem) -> Blocks | None:
    functions = problem.functions
    if functions is None or functions.kv_num_blocks is None:
        return None
    batch, heads, rows, _ = problem.query.shape
    states = functions.block_states(rows, problem.key.shape[2]).expand(batch, heads, -1, -1)
    sizes = constant(functions.block_rows), constant(functions.block_keys)
    return Blocks(elements(states), *sizes)


def _dropout(problem: Problem) -> Dropout | None:
    p = problem.dropout_p
    if not p:
        return None
    first_block, first_lane = divmod(problem.key_offset, KEYS_PER_BLOCK.value)
    return Dropout(
        seed=problem.seed,
        threshold=math.floor(p * 65536 + 0.5),
        keep_scale=1 / (1 - p) if p < 1 else 0.0,
        first_block=as_int32(first_block),
        row_offset=as_int32(problem.row_offset),
        head_offset=as_int32(problem.head_offset),
        batch_offset=as_int32(problem.batch_offset),
        first_lane=constant(first_lane),
    )
