"""Batching rules of the attention operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.operators import Operator
from sdpa._core.derivative import LSE, OUT, Derivative, roles_of
from sdpa._core.folding import is_worth_splitting, merge_batch
from sdpa._core.options import DIFFERENTIABLE, NAMES, with_axis
from sdpa._core.problem import Problem
from sdpa._core.softmax import Softmax

Batched = tuple[tuple[Tensor, ...], tuple[int, ...]]
_BATCHED = with_axis("batch")
_MAY_BROADCAST = ("mask", "alibi_slopes")


def map_by_loop(op: Operator, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Batched:
    """One call per sample. Right for any operator and arguments."""

    def sample(value: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, (list, tuple)):
            return [sample(*pair, index) for pair in zip(value, dim, strict=True)]
        return value if dim is None else value.select(dim, index)

    calls = [op(*sample(arguments, in_dims, index)) for index in range(info.batch_size)]
    results = tuple(torch.stack(parts) for parts in zip(*calls, strict=True))
    return results, (0,) * len(results)


def map_forward(op: Operator, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Batched:
    """One call with the samples folded into the batch, where the arguments allow that."""
    problem = Problem(*arguments)
    mapped = {name: dim for name, dim in zip(NAMES, in_dims, strict=False) if dim is not None}
    if not _may_fold(problem, mapped):
        return map_by_loop(op, info, in_dims, *arguments)

    tensors = {
        name: _samples_first(tensor, mapped.get(name))
        for name in _BATCHED
        if (tensor := getattr(problem, name)) is not None
    }
    batch = info.batch_size, tensors["query"].shape[1]
    if any(is_worth_splitting(tensor, batch) for tensor in tensors.values()):
        return map_by_loop(op, info, in_dims, *arguments)
    for name, tensor in tensors.items():
        if name not in _MAY_BROADCAST or tensor.shape[:2] != (1, 1):
            setattr(problem, name, merge_batch(tensor, batch))
        else:
            setattr(problem, name, tensor[0])
    results = op(*problem.arguments())
    return tuple(result.unflatten(0, batch) for result in results), (0, 0, 0)


def fold_samples(
    samples: int,
    derivative: Derivative,
    softmax: Softmax,
    own_dims: Sequence[int | None],
    argument_dims: Sequence[int | None],
) -> tuple[Derivative, Softmax, tuple[int, int]] | None:
    """The same for a derivative, with the shape of its folded batch, or None where it must loop.

    `own_dims` are the mapped dimensions of `softmax`, and then of the directions.
    """
    problem, count = derivative.problem, len(DIFFERENTIABLE)
    mapped = {name: dim for name, dim in zip(NAMES, argument_dims, strict=False) if dim is not None}
    if not _may_fold(problem, mapped) or problem.functions is not None or problem.has_scales():
        return None
    roles = roles_of(problem, derivative.modes).operands
    roles = [*roles[:count], OUT, LSE, LSE, *roles[count:]]
    dims = [*map(mapped.get, DIFFERENTIABLE), *own_dims]
    given = *problem.variables(), *softmax, *derivative.directions
    tensors = [x if x is None else _samples_first(x, at) for x, at in zip(given, dims, strict=True)]
    batch = samples, _samples_first(problem.query, dims[0]).shape[1]
    varying = {role for role, dim in zip(roles, dims, strict=True) if dim is not None}
    varying.update(derivative.wanted_roles())

    folded: list[Any] = []
    for role, tensor in zip(roles, tensors, strict=True):
        if tensor is None:
            folded.append(None)
        elif role not in varying and (
            role == "sinks" or (role in _MAY_BROADCAST and tensor.shape[1] == 1)
        ):
            folded.append(tensor[0])
        elif role == "sinks" or tensor.shape[1] != batch[1] or is_worth_splitting(tensor, batch):
            return None  # A gradient that sums over the batch must not sum over the samples.
        else:
            folded.append(merge_batch(tensor, batch))
    whole = problem.with_variables(folded[:count])
    derivative = Derivative(whole, derivative.modes, folded[count + 3 :], derivative.wanted)
    return derivative, Softmax(*folded[count : count + 3]), batch


def _may_fold(problem: Problem, mapped: dict[str, int]) -> bool:
    """Dropout and sequence tensors count batch entries, so folding would change their meaning."""
    return not (problem.dropout_p or problem.has_sequences()) and mapped.keys() <= _BATCHED.keys()


def _samples_first(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor[None] if dim is None else tensor.movedim(dim, 0)
