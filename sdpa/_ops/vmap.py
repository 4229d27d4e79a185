"""Batching rules of the attention operators."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from sdpa._core.problem import Problem

Batched = tuple[tuple[Tensor, ...], tuple[int, ...]]


def map_by_loop(op: OpOverload, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Batched:
    """One call per sample. Right for any operator and arguments."""

    def sample(index: int) -> list[Any]:
        pairs = zip(arguments, in_dims, strict=True)
        return [value if dim is None else value.select(dim, index) for value, dim in pairs]

    calls = [op(*sample(index)) for index in range(info.batch_size)]
    results = tuple(torch.stack(parts) for parts in zip(*calls, strict=True))
    return results, (0,) * len(results)


def map_forward(op: OpOverload, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Batched:
    """One call with the samples folded into the batch, where the arguments allow that."""
    problem = Problem(*arguments)
    query_dim, key_dim, value_dim, _, mask_dim, *other_dims = (*in_dims, None)
    # Dropout and sequence tensors count batch entries, so folding would change their meaning.
    if problem.dropout_p or problem.has_sequences() or any(dim is not None for dim in other_dims):
        return map_by_loop(op, info, in_dims, *arguments)

    def samples_first(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor[None] if dim is None else tensor.movedim(dim, 0)

    samples, batch = info.batch_size, samples_first(problem.query, query_dim).shape[1]

    def fold(tensor: Tensor, dim: int | None) -> Tensor:
        tensor = samples_first(tensor, dim)
        return tensor.expand(samples, batch, *tensor.shape[2:]).flatten(0, 1)

    problem.query = fold(problem.query, query_dim)
    problem.key = fold(problem.key, key_dim)
    problem.value = fold(problem.value, value_dim)
    if problem.mask is not None and (mask_dim is not None or problem.mask.shape[0] != 1):
        problem.mask = fold(problem.mask, mask_dim)
    if problem.alibi_slopes is not None:
        problem.alibi_slopes = fold(problem.alibi_slopes, None)
    results = op(*problem.arguments())
    return tuple(result.unflatten(0, (samples, batch)) for result in results), (0, 0, 0)
