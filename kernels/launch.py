"""Allocates a checked problem's results and launches its kernels, never waiting for the GPU."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from sdpa._core.checks import count_sequences
from sdpa._core.derivative import Tensors
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.layout import empty_in_order_of, strides_in_order_of
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._kernels import configs, repeats, tuning, variants
from sdpa._kernels.backward import key_gradients, query_gradients
from sdpa._kernels.call import Call, Combination, Gradients, Results, View
from sdpa._kernels.capture_gradients import CaptureGradients
from sdpa._kernels.configs import HEAD_DIMS, MOST_DECODE_ROWS, Config
from sdpa._kernels.decode import combine, decode
from sdpa._kernels.describe import (
    describe,
    describe_pages,
    describe_tables,
    describe_tangents,
    describe_window,
    descriptor,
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
from sdpa._kernels.variants import Launch
from sdpa._ops.checks import Programs

_MOST_SPLITS = 64
_FEWEST_KEYS_PER_SPLIT = 256
_PROGRAMS_PER_MULTIPROCESSOR = 2
_MOST_PROGRAMS = 2**31 - 1

T = TypeVar("T")
# A model's layers all ask the same.
_strides_of_output = lru_cache(maxsize=16)(strides_in_order_of)
_read_by_combine = attrgetter(*Combination._fields)


def forward(problem: Problem, programs: Programs, gpu: GpuFacts) -> tuple[Tensor, Tensor, Tensor]:
    out, (row_max, row_sum) = _new_output(problem), _new_softmax(problem)
    _attend(problem, programs, gpu, _results(out, row_max, row_sum))
    return out, row_max, row_sum


def output_alone(problem: Problem, programs: Programs, gpu: GpuFacts) -> Tensor:
    out = _new_output(problem)
    layout = repeats.layout_of(problem, out) if most_rows(problem) > MOST_DECODE_ROWS else None
    if not repeats.repeat(layout, problem, out):
        launch = _attend(problem, programs, gpu, Results(matrices(out), None, None))
        if layout is not None and launch is not None:
            repeats.remember(layout, launch)
    return out


def _attend(problem: Problem, programs: Programs, gpu: GpuFacts, results: Results) -> Launch | None:
    """Returns the launch of the prefill kernel, if that is the one that it takes."""
    if _has_no_rows(problem):
        return None
    call = describe(problem, programs, _locate(problem, by_row=results[:3], by_key=()), gpu)
    has_few_rows = most_rows(problem) <= MOST_DECODE_ROWS and not problem.for_backward
    if has_few_rows or _tile_width(call) > HEAD_DIMS[-1]:
        _in_tiles(decode, problem, gpu, call, partial(_decode, problem, gpu, call, results))
        return None
    return _in_tiles(prefill, problem, gpu, call, partial(_prefill, problem, call, results))


def tangents_of_results(
    problem: Problem, out: Tensor, tangents: Tensors, gpu: GpuFacts
) -> tuple[Tensor, ...]:
    tangent_out, (row_max, row_sum) = _new_output(problem), _new_softmax(problem)
    tangent_lse = torch.zeros_like(row_max)
    if not _has_no_rows(problem):
        results = _results(tangent_out, row_max, row_sum)
        places = _locate(problem, by_row=(*results[:3], elements(tangent_lse)), by_key=())
        call, moves = (
            describe(problem, Programs(), places, gpu),
            describe_tangents(problem, tangents),
        )
        arguments = moves, matrices(out), results, elements(tangent_lse)
        run = partial(
            _by_rows, tangent, problem, call, arguments, ADDS_REMAINDERS=_adds_remainders(problem)
        )
        _in_tiles(tangent, problem, gpu, call, run)
    return tangent_out, tangent_lse, row_max, row_sum


def _has_no_rows(problem: Problem) -> bool:
    batch, heads, rows, _ = problem.query.shape
    return batch * heads * rows == 0 or count_sequences(problem) == 0


def _new_output(problem: Problem) -> Tensor:
    query = problem.query
    batch, heads, rows, _ = query_shape = query.shape
    shape = batch, heads, rows, problem.value.shape[3]
    strides = _strides_of_output(query_shape, query.stride(), shape)
    out = query.new_empty_strided(shape, strides, dtype=problem.result_dtype())
    return out if problem.cu_seqlens_q is None else out.zero_()  # Rows may belong to no sequence.


def _new_softmax(problem: Problem) -> tuple[Tensor, Tensor]:
    row_max = problem.query.new_empty(problem.query.shape[:3], dtype=torch.float32)
    if problem.cu_seqlens_q is None:
        return row_max, torch.empty_like(row_max)
    return row_max.fill_(-math.inf), torch.zeros_like(row_max)


def _mends_rounding(problem: Problem) -> bool:
    return problem.for_backward and problem.query.dtype != torch.float32


def _adds_remainders(problem: Problem) -> bool:
    return _mends_rounding(problem) and _has_gradients_that_cancel(problem)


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
    new_grad_captures = partial(CaptureGradients, problem, programs.gradient, is_repeatable)
    if _has_no_rows(problem):
        sinks_shape = (0,) if problem.sinks is None else problem.sinks.shape
        extras = map(row_max.new_zeros, (mask_shape, sinks_shape))
        return *[grad.zero_() for grad in main], *extras, *new_grad_captures().totals()

    group = _group_size(problem)
    groups = query.shape[1] // group
    grad_query, grad_key, grad_value = main[0], *[_by_group(grad, groups) for grad in main[1:]]
    if problem.has_sequences():  # Some rows and slots may belong to no sequence.
        grad_query.zero_(), grad_key.zero_(), grad_value.zero_()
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
    shared = _results(*saved), grads

    def by_rows(config: Config) -> tuple[MaskGradient | None, CaptureGradients]:
        """It adds to cells of its own, so it may be run again."""
        grad_mask, grad_captures = None, new_grad_captures()
        if problem.mask is not None and needs_mask_grad:
            grad_mask = MaskGradient(problem, problem.mask, is_repeatable)
        for index, capture_cells in enumerate(grad_captures.passes()):
            arguments = (
                *shared,
                None if grad_lse is None else elements(grad_lse),
                *((None,) * 3 if grad_mask is None or index > 0 else grad_mask.arguments()),
                None if grad_sinks is None else elements(grad_sinks),
                capture_cells,
            )
            _by_rows(query_gradients, problem, call, arguments, config)
        return grad_mask, grad_captures

    def by_keys(config: Config) -> None:
        tiles = _cdiv(most_keys(problem), config.keys)
        _launch(
            key_gradients, problem, call, shared, config, tiles, sequences * groups, GROUP=group
        )

    grad_mask, grad_captures = _in_tiles(query_gradients, problem, gpu, call, by_rows)
    _in_tiles(key_gradients, problem, gpu, call, by_keys)

    for total, parts in zip(main[1:], (grad_key, grad_value), strict=True):
        if parts is not total:
            total.copy_(parts.unflatten(1, (total.shape[1], -1)).sum(2))
    return (
        *main,
        row_max.new_empty(0) if grad_mask is None else grad_mask.total(),
        row_max.new_empty(0) if grad_sinks is None else grad_sinks.sum((0, 2)),
        *grad_captures.totals(),
    )


def _prefill(problem: Problem, call: Call, results: Results, config: Config) -> Launch:
    adds_remainders = _adds_remainders(problem)
    sums_rounded = _mends_rounding(problem) and not adds_remainders
    return _by_rows(
        prefill, problem, call, (results,), config,
        SUMS_ROUNDED=sums_rounded, ADDS_REMAINDERS=adds_remainders,
    )  # fmt: skip


def _decode(problem: Problem, gpu: GpuFacts, call: Call, results: Results, config: Config) -> None:
    group, rows, sequences = _group_size(problem), most_rows(problem), count_sequences(problem)
    config = Config(min(config.rows, power_of_two_above(rows * group)), *config[1:])
    groups, tiles = sequences * call.heads // group, _cdiv(rows * group, config.rows)
    splits = _count_splits(problem, gpu, groups * tiles, config)

    parts = results
    if splits > 1:
        batch, *shape = results.out.data.shape
        weighted = problem.query.new_empty((batch * splits, *shape), dtype=torch.float32)
        part_max = weighted.new_empty(weighted.shape[:3])
        parts = _results(weighted, part_max, torch.empty_like(part_max))
    _launch(
        decode, problem, call, (parts, splits), config, tiles, groups * splits,
        GROUP=group, IS_SPLIT=splits > 1,
    )  # fmt: skip
    if splits > 1:
        read = Combination(*_read_by_combine(call))
        variants.launch(combine, sequences * call.heads * rows, read, parts, results, splits, rows)


def _count_splits(problem: Problem, gpu: GpuFacts, programs: int, config: Config) -> int:
    keys = most_keys(problem)
    if problem.num_splits:
        return max(1, min(problem.num_splits, _cdiv(keys, config.keys), _MOST_SPLITS))
    if UNBOUNDED not in (problem.window_left, problem.window_right):
        keys = min(keys, problem.window_left + problem.window_right + most_rows(problem))
    to_fill_gpu = gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // programs
    return max(1, min(to_fill_gpu, keys // _FEWEST_KEYS_PER_SPLIT, _MOST_SPLITS))


def _locate(
    problem: Problem, by_row: tuple[View | None, ...], by_key: tuple[View, ...]
) -> Tensor | None:
    """Each sequence's place. The views are the results in which a bad sequence gets NaN."""
    if not problem.has_sequences():
        return None
    sequences = count_sequences(problem)
    places = problem.query.new_empty((sequences, PLACE_SIZE.value), dtype=torch.int32)
    tables, pages, heads = describe_tables(problem), describe_pages(problem), problem.query.shape[1]
    by_row = tuple([view for view in by_row if view is not None])
    window, groups = describe_window(problem), heads // _group_size(problem)
    variants.launch(
        locate_sequences, sequences, tables, pages, window, places, by_row, by_key, heads, groups
    )
    return places


def _in_tiles(
    kernel: triton.JITFunction,
    problem: Problem,
    gpu: GpuFacts,
    call: Call,
    run: Callable[[Config], T],
) -> T:
    """Chooses the kernel's tiles, and calls `run`. Calling that again must change no result."""
    sizes = problem.query.element_size(), _tile_width(call)
    traits = _masking(problem, call), problem.for_backward, problem.has_scales()
    config = configs.choose(gpu, kernel.__name__, *sizes, *traits)
    if tuning.IS_ON:
        config = tuning.fastest(kernel, problem, gpu, call, config, run)
    try:
        return run(config)
    except triton.OutOfResources:
        return run(configs.SMALLEST)


def _by_rows(
    kernel: triton.JITFunction,
    problem: Problem,
    call: Call,
    arguments: tuple[Any, ...],
    config: Config,
    **constants: Any,
) -> Launch:
    """Launches a program for each tile of each head's rows."""
    tiles, heads = _cdiv(most_rows(problem), config.rows), count_sequences(problem) * call.heads
    return _launch(kernel, problem, call, arguments, config, tiles, heads, **constants)


def _launch(
    kernel: triton.JITFunction,
    problem: Problem,
    call: Call,
    arguments: tuple[Any, ...],
    config: Config,
    tiles: int,
    programs_per_tile: int,
    **constants: Any,
) -> Launch:
    programs = tiles * programs_per_tile
    if programs > _MOST_PROGRAMS:
        raise RuntimeError(
            f"this call needs {programs} programs, and a grid holds {_MOST_PROGRAMS}: "
            "pass max_rows and max_keys, or split the batch"
        )
    group, by_key = constants.get("GROUP", 1), kernel is key_gradients
    tile_lists = list_tiles(problem, call, config, tiles, group, by_key)
    return variants.launch(
        kernel,
        programs,
        call if tile_lists is None else call._replace(tile_lists=tile_lists),
        descriptor(call.key, config.keys) if config.descriptors else None,
        descriptor(call.value, config.keys) if config.descriptors else None,
        *arguments,
        tiles,
        **constants,
        ROWS=config.rows,
        KEYS=config.keys,
        num_warps=config.warps,
        num_stages=config.stages,
    )


def _masking(problem: Problem, call: Call) -> configs.Masking:
    if call.mask is None:
        return "none" if problem.functions is None else "tiles"
    return "tiles" if call.mask.is_aligned.value else "ragged"


def _tile_width(call: Call) -> int:
    return max(call.key.tile_width.value, call.value.tile_width.value)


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
