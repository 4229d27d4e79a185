"""The one derivative of every forward operator, in a backend or across ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._compat.autograd import call_below_autograd
from sdpa._compat.compiler import never_compiled
from sdpa._compat.modes import is_transformed, may_have_tangents
from sdpa._core.formula import reference_attention
from sdpa._core.options import DIFFERENTIABLE, NAMES
from sdpa._core.problem import Problem
from sdpa._core.snapshots import snapshot
from sdpa._core.softmax import Upstream
from sdpa._core.transforms import has_tangent
from sdpa._ops.pair import OperatorPair

_POSITIONS = [NAMES.index(name) for name in DIFFERENTIABLE]
_MASK = DIFFERENTIABLE.index("mask")


class Derivative(NamedTuple):
    """How a forward operator is differentiated."""

    operators: OperatorPair
    prefix_length: int = 0  # Of the arguments that both take first, such as a group's name.
    why_only_once: str | None = None  # Otherwise the formula gives second derivatives.

    def kernel(self) -> Callable[..., Any]:
        """What the operator runs on the Autograd dispatch key.

        `torch.library.register_autograd` costs several times as much per call, cannot change the
        arguments of forward, and gives a dual tensor a silently zero tangent where this raises.
        """
        forward, prefix_length = self.operators.forward, self.prefix_length

        @never_compiled
        def kernel(*inputs: Any) -> Any:
            needs_grad = Problem(*inputs[prefix_length:]).needs_grad()
            if needs_grad or (may_have_tangents() and has_tangent(inputs)):
                return FusedAttention.apply(*inputs, self)
            return call_below_autograd(forward, *inputs)

        return kernel


class FusedAttention(torch.autograd.Function):
    """Its inputs are the operator's, then the `Derivative`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        derivative = inputs[-1]
        prefix = inputs[: derivative.prefix_length]
        problem = Problem(*inputs[len(prefix) : -1])
        problem.for_backward = True
        arguments, dtype = problem.arguments(), problem.result_dtype()
        # Backward subtracts `grad_out . out` from terms of nearly its size, so `out` is saved
        # unrounded.
        problem.wide_results = True
        out, row_max, row_sum = call_below_autograd(
            derivative.operators.forward, *prefix, *problem.arguments()
        )
        ctx.derivative, ctx.prefix = derivative, prefix
        ctx.scalars = [None if isinstance(value, Tensor) else value for value in arguments]
        tensors = [_savable(value) if isinstance(value, Tensor) else None for value in arguments]
        ctx.save_for_backward(out, row_max, row_sum, *tensors)
        ctx.mark_non_differentiable(row_sum)
        ctx.set_materialize_grads(False)
        return out if out.dtype == dtype else out.to(dtype), row_max, row_sum

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        grad_out, grad_lse, _ = upstream
        derivative, prefix, needs_input_grad = ctx.derivative, ctx.prefix, ctx.needs_input_grad
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        problem = Problem(
            *[s if t is None else t for s, t in zip(ctx.scalars, tensors, strict=True)]
        )
        positions = [len(prefix) + at for at in _POSITIONS]
        # The dispatcher leaves out trailing arguments that have their defaults.
        wanted = [at < len(needs_input_grad) and needs_input_grad[at] for at in positions]
        if grad_out is None:
            grad_out = torch.zeros_like(out, dtype=problem.result_dtype())

        has_tangents = may_have_tangents() and (is_transformed(upstream) or has_tangent(upstream))
        if torch.is_grad_enabled() or has_tangents:
            if derivative.why_only_once is not None:
                raise RuntimeError(derivative.why_only_once)
            grads = _differentiable_grads(problem, wanted, grad_out, grad_lse)
        else:
            # The switch may have been turned on since forward ran, or was exported.
            if torch.are_deterministic_algorithms_enabled():
                problem.deterministic = True
            given = Upstream(grad_out, grad_lse, out, row_max, row_sum)
            grads = derivative.operators.call_backward(problem, given, wanted[_MASK], *prefix)

        by_input: list[Tensor | None] = [None] * len(needs_input_grad)
        for at, grad, is_wanted in zip(positions, grads, wanted, strict=True):
            if is_wanted:
                by_input[at] = grad
        return tuple(by_input)


def _savable(tensor: Tensor) -> Tensor:
    """Models cache masks and offsets during validation, and autograd cannot save those."""
    return snapshot(tensor) if tensor.is_inference() else tensor


def _differentiable_grads(
    problem: Problem, wanted: list[bool], grad_out: Tensor, grad_lse: Tensor | None
) -> list[Tensor | None]:
    """Gradients through the reference formula, for a backward that is itself differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = []
        for name, is_wanted in zip(DIFFERENTIABLE, wanted, strict=True):
            if is_wanted:
                # A view of its own keeps each role's gradient apart when they share a tensor.
                inputs.append(getattr(problem, name)[...])
                setattr(problem, name, inputs[-1])
        out, lse = reference_attention(problem)
    outputs, upstream = [out], [grad_out]
    if grad_lse is not None and lse.requires_grad:
        outputs, upstream = [out, lse], [grad_out, grad_lse]
    grads = iter(
        torch.autograd.grad(outputs, inputs, upstream, create_graph=create_graph, allow_unused=True)
    )
    return [next(grads) if is_wanted else None for is_wanted in wanted]
