"""Allocates a checked problem's results and launches its kernels, never waiting for the GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from sdpa._core.checks import count_sequences
from sdpa._core.derivative import Tensors
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.layout import empty_in_order_of
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._kernels import configs
from sdpa._kernels.backward import key_gradients, query_gradients
from sdpa._kernels.call import Call, Gradients, Results, View
from sdpa._kernels.capture_gradients import CaptureGradients
from sdpa._kernels.configs import COMPILER_OPTIONS, Config
from sdpa._kernels.decode import combine, decode
from sdpa._kernels.describe import (
    describe,
    describe_pages,
    describe_tables,
    describe_tangents,
    describe_window,
    elements,
    matrices,
    most_keys,
    most_rows,
    power_of_two_above,
)
from sdpa._kernels.forward import prefill
from sdpa._kernels.mask_gradient import MaskGradient
from sdpa._kernels.sequences import PLACE_SIZE, locate_sequences
from sdpa._kernels.tangent import tangent
from sdpa._kernels.tile_lists import list_tiles
from sdpa._ops.checks import Programs

_MOST_DECODE_ROWS = 16
_MOST_SPLITS = 64
_FEWEST_KEYS_PER_SPLIT = 256
_PROGRAMS_PER_MULTIPROCESSOR = 2
_MOST_PROGRAMS = 2**31 - 1


def forward(problem: Problem, programs: Programs, gpu: GpuFacts) -> tuple[Tensor, Tensor, Tensor]:
    query, (out, row_max, row_sum) = problem.query, _new_results(problem)
    if row_max.numel() == 0 or count_sequences(problem) == 0:
        return out, row_max, row_sum

    results = _results(out, row_max, row_sum)
    call = describe(problem, programs, _locate(problem, by_row=results, by_key=()), gpu)
    rows = most_rows(problem)
    if rows <= _MOST_DECODE_ROWS and not problem.for_backward:
        _decode(problem, gpu, call, results)
    else:
        config = _config(prefill, problem, gpu)
        matrix_count = count_sequences(problem) * call.heads
        mends_rounding = problem.for_backward and query.dtype != torch.float32
        adds_remainders = mends_rounding and _has_gradients_that_cancel(problem)
        _launch(
            prefill,
            problem,
            config,
            lambda c: _cdiv(rows, c.rows),
            matrix_count,
            call,
            results,
            SUMS_ROUNDED=mends_rounding and not adds_remainders,
            ADDS_REMAINDERS=adds_remainders,
        )
    return out, row_max, row_sum


def tangents_of_results(
    problem: Problem, out: Tensor, tangents: Tensors, gpu: GpuFacts
) -> tuple[Tensor, ...]:
    tangent_out, row_max, row_sum = _new_results(problem)
    tangent_lse, sequences = torch.zeros_like(row_max), count_sequences(problem)
    if row_max.numel() > 0 and sequences > 0:
        results = _results(tangent_out, row_max, row_sum)
        places = _locate(problem, by_row=(*results, elements(tangent_lse)), by_key=())
        _launch(
            tangent,
            problem,
            _config(tangent, problem, gpu),
            lambda c: _cdiv(most_rows(problem), c.rows),
            sequences * problem.query.shape[1],
            describe(problem, Programs(), places, gpu),
            *(describe_tangents(problem, tangents), matrices(out), results, elements(tangent_lse)),
        )
    return tangent_out, tangent_lse, row_max, row_sum


def _new_results(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    query, shape = problem.query, problem.query.shape[:3]
    out = empty_in_order_of(query, (*shape, problem.value.shape[3]), problem.result_dtype())
    row_max, row_sum = (query.new_empty(shape, dtype=torch.float32) for _ in range(2))
    if problem.cu_seqlens_q is not None:  # Some rows may belong to no sequence.
        out.zero_(), row_max.fill_(-math.inf), row_sum.zero_()
    return out, row_max, row_sum


def _has_gradients_that_cancel(problem: Problem) -> bool:
    """A sink's sums the output over all rows. That of a bias shared by all keys sums a row's dS.

    A captured tensor may be such a bias.
    """
    if problem.sinks is not None or any(each.is_floating_point() for each in problem.captures()):
        return True
    mask = problem.mask
    if mask is None or mask.dtype == torch.bool:
        return False
    return mask.size(-1) == 1 or mask.stride(-1) == 0


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    saved: tuple[Tensor, Tensor, Tensor],
    needs_mask_grad: bool,
    problem: Problem,
    programs: Programs,
    gpu: GpuFacts,
) -> tuple[Tensor, ...]:
    """The gradients of the differentiable arguments, and then those of any captures."""
    query, key, value, row_max = problem.query, problem.key, problem.value, saved[1]
    dtype, sequences = problem.result_dtype(), count_sequences(problem)
    main = [empty_in_order_of(tensor, tensor.shape, dtype) for tensor in (query, key, value)]
    mask_shape = problem.mask.shape if problem.mask is not None and needs_mask_grad else (0,)
    is_repeatable = problem.deterministic or torch.are_deterministic_algorithms_enabled()
    grad_captures = CaptureGradients(problem, programs.gradient, is_repeatable)
    if row_max.numel() == 0 or sequences == 0:
        sinks_shape = (0,) if problem.sinks is None else problem.sinks.shape
        extras = map(row_max.new_zeros, (mask_shape, sinks_shape))
        return *[grad.zero_() for grad in main], *extras, *grad_captures.totals()

    group = _group_size(problem)
    groups = query.shape[1] // group
    grad_query, grad_key, grad_value = main[0], *[_by_group(grad, groups) for grad in main[1:]]
    if problem.has_sequences():  # Some rows and slots may belong to no sequence.
        grad_query.zero_(), grad_key.zero_(), grad_value.zero_()
    grad_mask = None
    if problem.mask is not None and needs_mask_grad:
        grad_mask = MaskGradient(problem, problem.mask, is_repeatable)
    grad_sinks = None if problem.sinks is None else row_max.new_zeros(row_max.shape)

    grads = Gradients(
        out=matrices(grad_out.to(query.dtype)),
        query=matrices(grad_query),
        key=matrices(grad_key),
        value=matrices(grad_value),
        delta=elements(row_max.new_empty(row_max.shape)),
    )
    places = _locate(problem, by_row=(grads.query,), by_key=(grads.key, grads.value))
    call = describe(problem, programs, places, gpu)
    shared, rows, keys = (call, _results(*saved), grads), most_rows(problem), most_keys(problem)
    config = _config(query_gradients, problem, gpu)
    for index, capture_cells in enumerate(grad_captures.passes()):
        _launch(
            query_gradients,
            problem,
            config,
            lambda c: _cdiv(rows, c.rows),
            sequences * call.heads,
            *shared,
            None if grad_lse is None else elements(grad_lse),
            *((None,) * 3 if grad_mask is None or index > 0 else grad_mask.arguments()),
            None if grad_sinks is None else elements(grad_sinks),
            capture_cells,
        )
    config = _config(key_gradients, problem, gpu)
    _launch(
        key_gradients,
        problem,
        config,
        lambda c: _cdiv(keys, c.keys),
        sequences * groups,
        *shared,
        GROUP=group,
    )

    for total, parts in zip(main[1:], (grad_key, grad_value), strict=True):
        if parts is not total:
            total.copy_(parts.unflatten(1, (total.shape[1], -1)).sum(2))
    return (
        *main,
        row_max.new_empty(0) if grad_mask is None else grad_mask.total(),
        row_max.new_empty(0) if grad_sinks is None else grad_sinks.sum((0, 2)),
        *grad_captures.totals(),
    )


def _decode(problem: Problem, gpu: GpuFacts, call: Call, results: Results) -> None:
    group, rows, sequences = _group_size(problem), most_rows(problem), count_sequences(problem)
    groups = sequences * call.heads // group
    config = _config(decode, problem, gpu)
    config = config._replace(rows=min(config.rows, power_of_two_above(rows * group)))
    splits = _count_splits(problem, gpu, groups * _cdiv(rows * group, config.rows), config)

    parts = results
    if splits > 1:
        batch, *shape = results.out.data.shape
        weighted = problem.query.new_empty((batch * splits, *shape), dtype=torch.float32)
        parts = _results(weighted, *[weighted.new_empty(weighted.shape[:3]) for _ in range(2)])
    _launch(
        decode,
        problem,
        config,
        lambda c: _cdiv(rows * group, c.rows),
        groups * splits,
        *(call, parts, splits),
        GROUP=group,
        IS_SPLIT=splits > 1,
    )
    if splits > 1:
        combine[(sequences * call.heads * rows,)](
            call,
            parts,
            results,
            splits,
            rows,
            SPLITS=power_of_two_above(splits),
            **COMPILER_OPTIONS,
        )


def _count_splits(problem: Problem, gpu: GpuFacts, programs: int, config: Config) -> int:
    keys = most_keys(problem)
    if problem.num_splits:
        return max(1, min(problem.num_splits, _cdiv(keys, config.keys), _MOST_SPLITS))
    if UNBOUNDED not in (problem.window_left, problem.window_right):
        keys = min(keys, problem.window_left + problem.window_right + most_rows(problem))
    to_fill_gpu = gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // programs
    return max(1, min(to_fill_gpu, keys // _FEWEST_KEYS_PER_SPLIT, _MOST_SPLITS))


def _locate(problem: Problem, by_row: tuple[View, ...], by_key: tuple[View, ...]) -> Tensor | None:
    """Each sequence's place. The views are the results in which a bad sequence gets NaN."""
    if not problem.has_sequences():
        return None
    sequences = count_sequences(problem)
    places = problem.query.new_empty((sequences, PLACE_SIZE.value), dtype=torch.int32)
    tables, pages, heads = describe_tables(problem), describe_pages(problem), problem.query.shape[1]
    groups = heads // _group_size(problem)
    locate_sequences[(sequences,)](
        tables,
        pages,
        describe_window(problem),
        places,
        by_row,
        by_key,
        heads,
        groups,
        **COMPILER_OPTIONS,
    )
    return places


def _launch(
    kernel: triton.JITFunction,
    problem: Problem,
    config: Config,
    count_tiles: Callable[[Config], int],
    programs_per_tile: int,
    call: Call,
    *arguments: Any,
    **constants: Any,
) -> None:
    tiles = count_tiles(config)
    if tiles * programs_per_tile > _MOST_PROGRAMS:
        raise RuntimeError(
            f"this call needs {tiles * programs_per_tile} programs, and a grid holds "
            f"{_MOST_PROGRAMS}: pass max_rows and max_keys, or split the batch"
        )
    group, by_key = constants.get("GROUP", 1), kernel is key_gradients
    tile_lists = list_tiles(problem, call, config, tiles, group, by_key)
    try:
        kernel[(tiles * programs_per_tile,)](
            call._replace(tile_lists=tile_lists),
            *arguments,
            tiles,
            **constants,
            ROWS=config.rows,
            KEYS=config.keys,
            num_warps=config.warps,
            num_stages=config.stages,
            **COMPILER_OPTIONS,
        )
    except triton.OutOfResources:
        if config == configs.SMALLEST:
            raise
        grid = configs.SMALLEST, count_tiles, programs_per_tile
        _launch(kernel, problem, *grid, call, *arguments, **constants)


def _config(kernel: triton.JITFunction, problem: Problem, gpu: GpuFacts) -> Config:
    head_dim = max(problem.key.shape[3], problem.value.shape[3])
    element_size = problem.query.element_size()
    has_mask = problem.mask is not None or problem.functions is not None
    return configs.choose(gpu, kernel.__name__, element_size, head_dim, has_mask)


def _results(out: Tensor, row_max: Tensor, row_sum: Tensor) -> Results:
    return Results(matrices(out), elements(row_max), elements(row_sum))


def _group_size(problem: Problem) -> int:
    """How many neighbouring query heads share both their key head and their value head."""
    return problem.query.shape[1] // math.lcm(problem.key.shape[1], problem.value.shape[1])


def _by_group(grad: Tensor, groups: int) -> Tensor:
    """`grad`, or where several groups add to one of its heads, room for each one's part."""
    batch, heads, *rest = grad.shape
    return grad if heads == groups else grad.new_empty((batch, groups, *rest), dtype=torch.float32)


def _cdiv(size: int, part: int) -> int:
    return -(-size // part)
