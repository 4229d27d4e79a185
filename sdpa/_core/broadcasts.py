"""Copies and casts that store each element of an expanded tensor once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa._core.symbolic import always
from sdpa._core.transforms import may_differentiate


def is_expanded(tensor: Tensor) -> bool:
    return bool(_expanded_dims(tensor))


def unexpanded(tensor: Tensor) -> Tensor:
    """The view of `tensor` that has size 1 along every dimension of stride 0."""
    for dim in _expanded_dims(tensor):
        tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _expanded_dims(tensor: Tensor) -> list[int]:
    if not torch.compiler.is_compiling() and 0 not in tensor.stride():
        return []
    steps = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    return [dim for dim, (size, step) in steps if always(step == 0) and not always(size <= 1)]


def convert(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(tensor)` for an elementwise function, expanded as `tensor` is."""
    if not (may_unexpand(tensor) and is_expanded(tensor)):
        return function(tensor)
    return function(unexpanded(tensor)).expand(tensor.shape)


def pad_columns(tensor: Tensor, columns: int) -> Tensor:
    """`tensor` with zeros after its last column, up to `columns`."""
    if tensor.shape[-1] == columns:
        return tensor
    own = unexpanded(tensor) if may_unexpand(tensor) else tensor
    padded = pad(own.expand(*own.shape[:-1], tensor.shape[-1]), (0, columns - tensor.shape[-1]))
    return padded.expand(*tensor.shape[:-1], columns)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else convert(tensor, lambda each: each.to(dtype))


def snapshot(tensor: Tensor) -> Tensor:
    """A differentiable copy that autograd can save, even of a tensor from inference mode.

    `torch._lazy_clone` would put the copying off, but marks the original: that then moves when it
    is written, strands any pointer to it, and can no longer be resized.
    """
    return convert(tensor, Tensor.clone)


def may_unexpand(tensor: Tensor) -> bool:
    """Elements that share their memory still have a gradient, or a tangent, each."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not may_differentiate(tensor)
