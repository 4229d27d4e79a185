"""The derivative of a forward operator."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from sdpa._compat.imports import never_compiled
from sdpa._core.formula import reference_attention
from sdpa._core.problem import Problem
from sdpa._core.transforms import has_tangent, in_dual_level
from sdpa._ops.out_of_memory import call_operator

# In the order of the backward operator's results.
_DIFFERENTIABLE = ("query", "key", "value", "mask", "sinks")
_NAMES = [field.name for field in fields(Problem)]
_POSITIONS = [_NAMES.index(name) for name in _DIFFERENTIABLE]


def autograd_kernel(forward: OpOverload, backward: OpOverload) -> Callable[..., Any]:
    """What `forward` runs on the Autograd dispatch key.

    `torch.library.register_autograd` costs several times as much per call, and gives a dual tensor
    a silently zero tangent where this raises.
    """

    @never_compiled
    def kernel(*arguments: Any) -> Any:
        if Problem(*arguments).needs_grad() or (in_dual_level() and has_tangent(arguments)):
            return FusedAttention.apply(*arguments, forward, backward)
        with torch._C._AutoDispatchBelowAutograd():
            return forward(*arguments)

    return kernel


class FusedAttention(torch.autograd.Function):
    """Its inputs are the operator's arguments, then the two operators."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        *arguments, forward, ctx.backward_op = inputs
        problem = Problem(*arguments)
        problem.for_backward = True
        dtype, problem.wide_results = problem.result_dtype(), True
        with torch._C._AutoDispatchBelowAutograd():
            out, row_max, row_sum = forward(*problem.arguments())
        tensors = [_savable(value) if isinstance(value, Tensor) else None for value in arguments]
        problem.wide_results = dtype != problem.query.dtype
        ctx.scalars = [None if isinstance(v, Tensor) else v for v in problem.arguments()]
        tensors += [None] * (len(ctx.scalars) - len(tensors))
        ctx.save_for_backward(out, row_max, row_sum, *tensors)
        ctx.mark_non_differentiable(row_sum)
        ctx.set_materialize_grads(False)
        return out.to(dtype), row_max, row_sum

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        grad_out, grad_lse, _ = upstream
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        arguments = [s if t is None else t for s, t in zip(ctx.scalars, tensors, strict=True)]
        # The dispatcher leaves out trailing arguments that have their defaults.
        wanted = [at < len(ctx.needs_input_grad) and ctx.needs_input_grad[at] for at in _POSITIONS]
        if grad_out is None:
            grad_out = torch.zeros_like(out)

        if torch.is_grad_enabled() or in_dual_level():
            grads = _differentiable_grads(Problem(*arguments), wanted, grad_out, grad_lse)
        else:
            needs_mask_grad = wanted[_DIFFERENTIABLE.index("mask")]
            # The switch may have been turned on since forward ran, or was exported.
            if torch.are_deterministic_algorithms_enabled():
                arguments = list(replace(Problem(*arguments), deterministic=True).arguments())
            given = grad_out, grad_lse, out, row_max, row_sum, needs_mask_grad
            grads = call_operator(ctx.backward_op, *given, *arguments)

        by_input: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for at, grad, is_wanted in zip(_POSITIONS, grads, wanted, strict=True):
            if is_wanted:
                by_input[at] = grad
        return tuple(by_input)


def _savable(tensor: Tensor) -> Tensor:
    """Models cache boolean masks during validation. PyTorch saves only a converted copy of one."""
    return tensor.clone() if tensor.dtype == torch.bool and tensor.is_inference() else tensor


def _differentiable_grads(
    problem: Problem, wanted: list[bool], grad_out: Tensor, grad_lse: Tensor | None
) -> list[Tensor | None]:
    """Gradients through the reference formula, for a backward that is itself differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = []
        for name, is_wanted in zip(_DIFFERENTIABLE, wanted, strict=True):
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
