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
        if not any(_is_lone_index(each) for each in indices):
            return function(*args)
        # As in torch, those that are one number go first, and the others index what is left.
        spare = tensor.dim() - sum([_dims_taken(each) for each in indices])
        lone: list[Tensor | None] = []
        for each in indices:
            taken = spare if each is Ellipsis else _dims_taken(each)
            lone += [each] if _is_lone_index(each) else [None] * taken
        while lone[-1] is None:
            lone.pop()
        others = tuple([each for each in indices if not _is_lone_index(each)])
        gathered = torch.ops.aten.index(tensor, lone)
        return gathered[others] if others else gathered


def _dims_taken(index: Any) -> int:
    if isinstance(index, Tensor):
        return index.dim() if index.dtype == torch.bool else 1
    return int(not (index is None or index is Ellipsis or isinstance(index, bool)))


def _is_lone_index(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dim() == 0 and index.dtype != torch.bool


def apply_functions(
    problem: Problem, scores: Tensor, visible: Tensor, corner: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The scores after `score_mod`, and which of the `visible` ones the block mask leaves."""
    functions = problem.functions
    assert functions is not None
    spans = [(at, at + size) for at, size in zip((0, 0, *corner), scores.shape, strict=True)]
    counts = [torch.arange(*span, device=scores.device) for span in spans]
    indices, faults = spread(counts), []
    operands = functions.integers, functions.captures, indices
    if functions.kv_num_blocks is not None:
        states = functions.block_states(spans[2][1], spans[3][1])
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
    elif problem.inexpressible is not None and problem.score_mod is not None and scores.numel():
        result = _on_visible_scores(problem.score_mod, counts, scores, visible)
        scores = _tied(result.to(scores.dtype), scores)
    for fault in faults:
        scores = torch.where(_unless_raised(fault & visible), math.nan, scores)
    return scores, visible


def _on_visible_scores(
    score_mod: Callable[..., Any], counts: Sequence[Tensor], scores: Tensor, visible: Tensor
) -> Tensor:
    """A hidden score repeats a visible one. Its own index may be out of range, or its slope NaN."""
    visible = visible.expand(scores.shape)
    # In integers: Inductor's C++ for the maximum of booleans does not compile on a partial vector.
    sees_any, first_keys = visible.int().max(3)
    rows = torch.where(sees_any == 1, counts[2], sees_any.argmax(2, keepdim=True))
    spare_keys = first_keys.gather(2, rows)[..., None]
    spare_scores = scores.detach().gather(3, first_keys[..., None]).gather(2, rows[..., None])
    keys = torch.where(visible, counts[3], spare_keys)
    return on_every_score(
        score_mod, [*counts[:2], rows, keys], torch.where(visible, scores, spare_scores)
    )


def on_every_score(
    function: Callable[..., Any], indices: Sequence[Tensor], scores: Tensor | None = None
) -> Tensor:
    """A function that has no program, mapped over the batch, heads, rows and keys.

    Each of the `indices` has its own axis, and either none or all of the axes before it.
    """
    first = [] if scores is None else [scores]

    def mapped(*arguments: Tensor) -> Tensor:
        result = function(*[each.clone() for each in arguments])
        result = torch.as_tensor(result, device=indices[0].device)
        if scores is None and result.dtype != torch.bool:
            raise RuntimeError(f"mask_mod must return a boolean, got {result.dtype}")
        if result.numel() != 1:
            name, shape = "mask_mod" if scores is None else "score_mod", tuple(result.shape)
            raise RuntimeError(f"{name} must return one number for each score, got shape {shape}")
        return result.reshape(())

    for axis in reversed(range(len(indices))):
        has_axis = [own == axis or (own > axis and x.dim() > 1) for own, x in enumerate(indices)]
        mapped = torch.vmap(mapped, (*[0] * len(first), *[0 if has else None for has in has_axis]))
    with GatheringMode():
        return mapped(*first, *indices)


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
