"""Batching rules of the attention operators."""

from typing import Any

import torch
from torch import Tensor

from sdpa._compat.operators import Operator
from sdpa._core.folding import is_worth_splitting, merge_batch
from sdpa._core.options import NAMES, with_axis
from sdpa._core.problem import Problem

Batched = tuple[tuple[Tensor, ...], tuple[int, ...]]
_BATCHED = with_axis("batch")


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
    # Dropout and sequence tensors count batch entries, so folding would change their meaning.
    if problem.dropout_p or problem.has_sequences() or not mapped.keys() <= _BATCHED.keys():
        return map_by_loop(op, info, in_dims, *arguments)

    tensors = {
        name: tensor.movedim(mapped[name], 0) if name in mapped else tensor[None]
        for name in _BATCHED
        if (tensor := getattr(problem, name)) is not None
    }
    batch = info.batch_size, tensors["query"].shape[1]
    if any(is_worth_splitting(tensor, batch) for tensor in tensors.values()):
        return map_by_loop(op, info, in_dims, *arguments)
    for name, tensor in tensors.items():
        if name in ("query", "key", "value") or tensor.shape[:2] != (1, 1):
            setattr(problem, name, merge_batch(tensor, batch))
        else:
            setattr(problem, name, tensor[0])
    results = op(*problem.arguments())
    return tuple(result.unflatten(0, batch) for result in results), (0, 0, 0)
