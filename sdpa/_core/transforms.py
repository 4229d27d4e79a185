"""Tells when the operators' first-order, reverse-mode autograd is not enough."""

import torch
from torch._C._functorch import TransformType
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad

from sdpa._core.problem import Problem


def needs_formula(problem: Problem) -> bool:
    """Whether the call is under forward-mode AD, or a `torch.func` transform other than vmap."""
    if torch._C._are_functorch_transforms_active():
        # Under vmap a tangent cannot be seen, so any open dual level counts.
        return in_dual_level() or not _only_vmap()
    return in_dual_level() and has_tangent(problem.arguments())


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(values: tuple[object, ...]) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def _only_vmap() -> bool:
    if not torch._C._are_functorch_transforms_active():
        return True
    transform = retrieve_current_functorch_interpreter()
    if transform.key() != TransformType.Vmap:
        return False
    with transform.lower():
        return _only_vmap()
