"""Tells which derivatives may be asked of a call."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sdpa._compat.autograd import is_below_autograd
from sdpa._compat.dual_level import may_have_tangents, note_dual_call
from sdpa._compat.modes import is_only_vmapped, is_transformed, may_be_transformed
from sdpa._core.problem import Problem


def outgrows_backward(problem: Problem) -> bool:
    """Whether the call is under forward-mode AD, or a `torch.func` transform other than vmap."""
    if may_be_transformed() and is_transformed([*problem.arguments(), *problem.captures()]):
        # Under vmap a tangent cannot be seen, so any open dual level counts.
        return may_have_tangents() or not is_only_vmapped()
    return may_have_tangents() and has_tangent([*problem.arguments(), *problem.captures()])


def has_tangent(values: Iterable[object]) -> bool:
    if is_below_autograd() and not may_be_transformed():  # Unpacking would fail there.
        return False
    tensors = [value for value in values if isinstance(value, Tensor)]
    return any(forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors)


def arrives_with_tangent(tensors: Sequence[Tensor | None]) -> bool:
    """`has_tangent` for an Autograd kernel."""
    is_traced = torch.compiler.is_compiling()
    moves = (may_have_tangents() or may_be_transformed() or is_traced) and has_tangent(tensors)
    if moves and not may_be_transformed():
        note_dual_call(tensors)
    return moves


def refuse_derivatives_of_bytes(problem: Problem, in_kernel: bool = False) -> None:
    """Only an Autograd kernel sees what each level of a transform asks for."""
    given = problem.key, problem.value, problem.key_scales, problem.value_scales
    tensors = [each for each in given if isinstance(each, Tensor) and each.is_floating_point()]
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if needs_grad or (in_kernel and arrives_with_tangent(tensors)):
        raise RuntimeError("8-bit keys and values and their scales have no gradient: detach them")


def may_differentiate(tensor: Tensor) -> bool:
    """Whether a derivative may pass through `tensor`, in either mode."""
    if not tensor.is_floating_point():
        return False
    if (tensor.requires_grad and torch.is_grad_enabled()) or is_transformed([tensor]):
        return True
    return may_have_tangents() and has_tangent([tensor])
