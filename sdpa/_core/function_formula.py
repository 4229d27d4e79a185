"""The formula's part in `score_mod` and `block_mask`: both, on whole tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdpa._compat.modes import is_transformed
from sdpa._core.functions import FULL, PARTIAL
from sdpa._core.problem import Problem
from sdpa._core.programs.evaluation import evaluate

FAULT = (
    "a score_mod or mask_mod indexed a captured tensor out of range, or divided an integer by "
    "zero, at a score that is not hidden"
)


class GatheringMode(TorchFunctionMode):
    """torch reads an index of no dimensions as a Python number, which vmap and tracers lack."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in ("__getitem__", "getitem") or not isinstance(args[0], Tensor):
            return function(*args, **(kwargs or {}))
        tensor, index = args
        indices = index if isinstance(index, tuple) else (index,)
        if not any(_is_lone_index(each) for each in indices) or any(
            each is None or isinstance(each, (list, bool)) for each in indices
        ):
            return function(*args)
        dim = 0
        for at, each in enumerate(indices):
            if each is Ellipsis:
                dim = tensor.dim() - (len(indices) - at - 1)
            elif isinstance(each, Tensor):
                tensor = torch.ops.aten.index(tensor, [*[None] * dim, each])
                dim += each.dim()
            else:
                tensor = tensor[(*[slice(None)] * dim, each)]
                dim += int(isinstance(each, slice))
        return tensor


def _is_lone_index(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dim() == 0 and index.dtype != torch.bool


def apply_functions(problem: Problem, scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The scores after `score_mod`, and which of the `visible` ones the block mask leaves."""
    functions = problem.functions
    assert functions is not None
    counts = [torch.arange(size, device=scores.device) for size in scores.shape]
    indices, faults = spread(counts), []
    operands = functions.integers, functions.captures, indices
    if functions.kv_num_blocks is not None:
        states = functions.block_states(*scores.shape[2:])
        states = states[:, :, counts[2] // functions.block_rows]
        states = states[..., counts[3] // functions.block_keys]
        program, fault = functions.read(functions.mask_program, "mask", scores.dtype), None
        if program is None:
            shown = on_every_score(problem.block_mask.mask_mod, counts)
        else:
            shown, fault = evaluate(program, *operands)
        if fault is not None:
            faults, shown = [fault & (states == PARTIAL)], shown | fault
        visible = visible & ((states == FULL) | ((states == PARTIAL) & shown))

    program = functions.read(functions.score_program, "score", scores.dtype)
    if program is not None:
        result, fault = evaluate(program, *operands, scores, visible)
        faults += [] if fault is None else [fault]
        scores = _tied(result.expand(scores.shape), scores)
    elif problem.inexpressible is not None and problem.score_mod is not None:
        seen = torch.where(visible, scores, scores.detach())  # A hidden slope may be NaN.
        scores = _tied(on_every_score(problem.score_mod, counts, seen).to(scores.dtype), scores)
    for fault in faults:
        scores = torch.where(_unless_raised(fault & visible), math.nan, scores)
    return scores, visible


def on_every_score(
    function: Callable[..., Any], counts: Sequence[Tensor], scores: Tensor | None = None
) -> Tensor:
    """A function that has no program, mapped over `counts`: the batch, heads, rows and keys."""
    first = [] if scores is None else [scores]

    def mapped(*arguments: Tensor) -> Tensor:
        return torch.as_tensor(function(*[x.clone() for x in arguments]), device=counts[0].device)

    for axis in reversed(range(len(counts))):
        own_axis = [0 if each == axis else None for each in range(len(counts))]
        mapped = torch.vmap(mapped, (*[0] * len(first), *own_axis))
    with GatheringMode():
        return mapped(*first, *counts)


def spread(counts: Sequence[Tensor]) -> list[Tensor]:
    """Each along an axis of its own."""
    return [each.view(-1, *[1] * (len(counts) - 1 - axis)) for axis, each in enumerate(counts)]


def _tied(result: Tensor, scores: Tensor) -> Tensor:
    """Where a function ignores the scores, their gradient is zero and not missing."""
    return torch.where(scores.new_ones((), dtype=torch.bool), result, scores)


def _unless_raised(faults: Tensor) -> Tensor:
    """Raises where the values can be read at no cost. Elsewhere a fault gives NaN."""
    is_readable = faults.is_cpu and type(faults) is Tensor and not is_transformed([faults])
    if is_readable and not torch.compiler.is_compiling() and faults.any():
        raise RuntimeError(FAULT)
    return faults
