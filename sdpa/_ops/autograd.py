"""The one autograd function of every forward operator, in a backend or across ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from sdpa._compat.compiler import never_compiled
from sdpa._compat.dual_level import may_have_tangents
from sdpa._compat.legacy_vmap import is_legacy_batched
from sdpa._compat.levels import apply_at_this_level
from sdpa._compat.modes import is_tracing, is_transformed, may_be_transformed
from sdpa._core.derivative import FORWARD, REVERSE, Derivative
from sdpa._core.problem import Problem
from sdpa._core.softmax import Softmax, Upstream
from sdpa._core.transforms import (
    arrives_with_tangent,
    has_tangent,
    outgrows_backward,
    refuse_derivatives_of_bytes,
)
from sdpa._ops import saving
from sdpa._ops.derivative import differentiate
from sdpa._ops.pair import OperatorPair


def call_forward(operators: OperatorPair, problem: Problem) -> tuple[Tensor, ...]:
    """The differentiable `(out, row_max, row_sum)` of a backend's operators."""
    if not (
        is_compiling()
        or may_be_transformed()
        or may_have_tangents()
        or is_tracing()
        or has_torch_function_unary(problem.query)
    ):
        return _differentiably(operators, problem)  # The dispatcher would only bring us there.
    out, *statistics = operators.forward(*operators.forward_inputs(problem))
    # As with PyTorch's unfused path, which is all that it has there, `out` may be changed in place.
    return out.clone() if outgrows_backward(problem) else out, *statistics


def autograd_kernel(operators: OperatorPair) -> Callable[..., Any]:
    """What the forward operator runs on the Autograd dispatch key.

    `torch.library.register_autograd` costs several times as much per call, cannot change the
    arguments of forward, and gives a dual tensor a silently zero tangent.
    """

    @never_compiled
    def kernel(*inputs: Any) -> Any:
        problem, prefix = operators.split(inputs)
        return _differentiably(operators, problem, *prefix)

    return kernel


def _differentiably(operators: OperatorPair, problem: Problem, *prefix: Any) -> tuple[Tensor, ...]:
    if problem.has_scales():
        refuse_derivatives_of_bytes(problem, in_kernel=True)
    moves = arrives_with_tangent(problem.variables())
    if moves and operators.why_only_once is not None:
        raise RuntimeError(operators.why_only_once)
    if moves or (problem.needs_grad() and not torch.is_inference_mode_enabled()):
        return apply_at_this_level(FusedAttention, *problem.variables(), operators, problem, prefix)
    return operators.run_forward(problem, *prefix)


class FusedAttention(torch.autograd.Function):
    """Takes a problem's variables, the operators, the problem and a prefix.

    The derivatives of `row_max` are those of the LSE, and `row_sum` has none.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        ctx.operators, given, ctx.prefix, for_outer_levels = inputs[-4:]
        problem = Problem(*given.arguments())
        problem.for_backward, problem.functions = True, given.functions
        dtype = problem.result_dtype()

        def run() -> tuple[Tensor, ...]:
            # Backward subtracts `grad_out . out` from terms of nearly its size, so it needs `out`
            # before rounding.
            problem.wide_results = True
            out, row_max, row_sum = ctx.operators.run_forward(problem, *ctx.prefix)
            problem.wide_results = given.wide_results
            return out if out.dtype == dtype else out.to(dtype), out, row_max, row_sum

        result, out, row_max, row_sum = for_outer_levels(run)
        saving.save(ctx, problem, out, row_max, row_sum)
        ctx.mark_non_differentiable(row_sum)
        return result, row_max, row_sum

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        (grad_out, grad_lse, _), (problem, softmax) = upstream, saving.load(ctx)
        if grad_out is None:
            grad_out = torch.zeros_like(softmax[0], dtype=problem.result_dtype())
        given, wanted = Upstream(grad_out, grad_lse, *softmax), ctx.needs_input_grad[:-4]
        return *gradients(ctx.operators, problem, given, wanted, *ctx.prefix), *[None] * 4

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        problem, softmax = saving.load(ctx)
        derivative = Derivative(problem, FORWARD, tangents[:-4], (True, True))
        return *differentiate(ctx.operators, derivative, Softmax(*softmax)), None


def gradients(
    operators: OperatorPair, problem: Problem, given: Upstream, wanted: Sequence[bool], *prefix: Any
) -> list[Tensor | None]:
    """Those of a problem's variables that are `wanted`, or else None."""
    # The switch may have been turned on since forward ran, or was exported.
    if torch.are_deterministic_algorithms_enabled():
        problem.deterministic = True
    upstream = given.grad_out, given.grad_lse
    is_differentiated = torch.is_grad_enabled() or (
        may_have_tangents()
        and (is_transformed(upstream) or has_tangent([*upstream, *problem.variables()]))
    )
    if operators.why_only_once is not None:
        if is_differentiated:
            raise RuntimeError(operators.why_only_once)
    elif (
        is_differentiated
        or is_transformed(upstream)
        or not operators.has_kernel(problem, REVERSE, wanted)
        or (not is_compiling() and any(x is not None and is_legacy_batched(x) for x in upstream))
    ):
        derivative = Derivative(problem, REVERSE, upstream, wanted)
        return derivative.spread(differentiate(operators, derivative, Softmax(*given[2:])))
    grads = operators.gradients(problem, given, wanted, *prefix)
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True)]
