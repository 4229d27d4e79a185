"""Turns a checked `Problem` into the tuples that the kernels read."""

import math

import torch
import triton.language as tl
from torch import Tensor

from sdpa._core.derivative import Tensors
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._kernels.call import Blocks, Call, Dropout, Pages, Tangents, View, Window
from sdpa._kernels.dropout import KEYS_PER_BLOCK
from sdpa._kernels.sequences import Tables
from sdpa._kernels.translation import translate
from sdpa._ops.checks import Programs

SMALLEST_TILE = 16  # that `tl.dot` takes
# Lengths are at most half of this, so a window clamped to it hides the same keys within int32.
_FARTHEST = 2**30
_ONE = tl.constexpr(1)


def power_of_two_above(size: int) -> int:
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def matrices(tensor: Tensor) -> View:
    """Of a 4-D tensor that is read or written in whole rows."""
    (batch, head, row, column), width = tensor.stride(), tensor.shape[3]
    tile_width = power_of_two_above(width)
    return View(tensor, batch, head, row, column, tl.constexpr(width), tl.constexpr(tile_width))


def elements(tensor: Tensor) -> View:
    """Of a tensor of up to four dimensions. Those that it lacks come last, and broadcast."""
    batch, head, row, column, *_ = *tensor.stride(), 0, 0, 0
    return View(tensor, batch, head, row, column, _ONE, _ONE)


def over_scores(tensor: Tensor, problem: Problem) -> View:
    """Of a mask or its gradient."""
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    return elements(tensor.expand(*problem.query.shape[:3], problem.key.shape[2]))


def describe(problem: Problem, programs: Programs, places: Tensor | None, gpu: GpuFacts) -> Call:
    query, key, value = problem.query, problem.key, problem.value
    heads = query.shape[1]
    assert problem.scale is not None
    # Three TF32 products on NVIDIA's tensor cores come within rounding of one in float32.
    splits_float32 = query.dtype == torch.float32 and gpu.capability > 0
    return Call(
        query=matrices(query),
        key=matrices(key.view(torch.int8) if problem.has_scales() else key),
        value=matrices(value.view(torch.int8) if problem.has_scales() else value),
        key_scales=_scales(problem.key_scales, key),
        value_scales=_scales(problem.value_scales, value),
        heads=heads,
        heads_per_key=heads // key.shape[1],
        heads_per_value=heads // value.shape[1],
        rows=query.shape[2],
        keys=key.shape[2],
        places=places,
        pages=describe_pages(problem),
        scale=problem.scale,
        softcap=problem.softcap or None,
        alibi_slopes=None if problem.alibi_slopes is None else _per_head(problem.alibi_slopes),
        mask=None if problem.mask is None else over_scores(problem.mask, problem),
        window=describe_window(problem),
        sinks=None if problem.sinks is None else _per_head(problem.sinks[None]),
        dropout=_dropout(problem),
        blocks=_blocks(problem),
        tile_lists=None,  # They depend on each kernel's tiles.
        **translate(problem, programs)._asdict(),
        is_float8=tl.constexpr(key.dtype == torch.float8_e4m3fn),
        precision=tl.constexpr("tf32x3" if splits_float32 else "ieee"),
    )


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
    return Pages(table.contiguous(), table.shape[1], tl.constexpr(problem.key.shape[2] or 1))


def _scales(scales: Tensor | None, tensor: Tensor) -> View | None:
    return None if scales is None else elements(scales.expand(tensor.shape[:3]))


def _contiguous(table: Tensor | None) -> Tensor | None:
    return None if table is None else table.contiguous()


def describe_window(problem: Problem) -> Window:
    lowest, highest = (
        None
        if side == UNBOUNDED
        else max(-_FARTHEST, min(problem.diagonal + sign * side, _FARTHEST))
        for sign, side in ((-1, problem.window_left), (1, problem.window_right))
    )
    return Window(lowest, highest, float(problem.diagonal), tl.constexpr(problem.bottom_right))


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
    sizes = tl.constexpr(functions.block_rows), tl.constexpr(functions.block_keys)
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
        first_block=_as_int32(first_block),
        row_offset=_as_int32(problem.row_offset),
        head_offset=_as_int32(problem.head_offset),
        batch_offset=_as_int32(problem.batch_offset),
        first_lane=tl.constexpr(first_lane),
    )


def _as_int32(number: int) -> int:
    """The same modulo 2^32, which is all that Philox sees."""
    return (number + 2**31) % 2**32 - 2**31
