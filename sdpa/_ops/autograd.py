"""The one derivative of every forward operator, in a backend or across ranks."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from sdpa._compat.compiler import never_compiled
from sdpa._compat.modes import is_tracing, is_transformed, may_be_transformed, may_have_tangents
from sdpa._core.broadcasts import snapshot
from sdpa._core.formula import reference_attention
from sdpa._core.options import DIFFERENTIABLE, NAMES, TENSORS
from sdpa._core.problem import Problem
from sdpa._core.softmax import Upstream
from sdpa._core.transforms import has_tangent
from sdpa._ops.pair import OperatorPair

_MASK = DIFFERENTIABLE.index("mask")
_TENSORS = [each.name for each in TENSORS]
_SCALARS = [name for name in NAMES if name not in _TENSORS]
_IN_SCHEMA_ORDER = [[*_TENSORS, *_SCALARS].index(name) for name in NAMES]
_read_tensors, _read_scalars = attrgetter(*_TENSORS), attrgetter(*_SCALARS)
_read_differentiable = attrgetter(*DIFFERENTIABLE)


def call_forward(operators: OperatorPair, problem: Problem) -> tuple[Tensor, ...]:
    """The differentiable `(out, row_max, row_sum)` of a backend's operators."""
    if (
        is_compiling()
        or may_be_transformed()
        or is_tracing()
        or has_torch_function_unary(problem.query)
    ):
        return operators.forward(*problem.arguments())
    return _differentiably(operators, problem)  # The dispatcher would only bring us there.


def autograd_kernel(operators: OperatorPair) -> Callable[..., Any]:
    """What the forward operator runs on the Autograd dispatch key.

    `torch.library.register_autograd` costs several times as much per call, cannot change the
    arguments of forward, and gives a dual tensor a silently zero tangent.
    """

    @never_compiled
    def kernel(*inputs: Any) -> Any:
        if may_have_tangents() and has_tangent(inputs):
            raise RuntimeError(f"{operators.forward} has no jvp: call it through sdpa.attention")
        prefix = inputs[: operators.prefix_length]
        return _differentiably(operators, Problem(*inputs[len(prefix) :]), *prefix)

    return kernel


def _differentiably(operators: OperatorPair, problem: Problem, *prefix: Any) -> tuple[Tensor, ...]:
    if problem.needs_grad() and not torch.is_inference_mode_enabled():
        return FusedAttention.apply(*_read_differentiable(problem), operators, problem, prefix)
    return operators.run_forward(problem, *prefix)


class FusedAttention(torch.autograd.Function):
    """Takes a problem's differentiable tensors, then the operators, the problem and a prefix."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        ctx.operators, given, ctx.prefix = inputs[len(DIFFERENTIABLE) :]
        problem = Problem(*given.arguments())
        problem.for_backward = True
        ctx.scalars, dtype = _read_scalars(problem), problem.result_dtype()
        # Backward subtracts `grad_out . out` from terms of nearly its size, so it needs `out`
        # before rounding.
        problem.wide_results = True
        out, row_max, row_sum = ctx.operators.run_forward(problem, *ctx.prefix)
        # Models cache masks and offsets during validation, and autograd cannot save those.
        tensors = [
            snapshot(each) if each is not None and each.is_inference() else each
            for each in _read_tensors(problem)
        ]
        ctx.save_for_backward(out, row_max, row_sum, *tensors)
        ctx.mark_non_differentiable(row_sum)
        ctx.set_materialize_grads(False)
        return out if out.dtype == dtype else out.to(dtype), row_max, row_sum

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        grad_out, grad_lse, _ = upstream
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        saved = [*tensors, *ctx.scalars]
        problem = Problem(*[saved[at] for at in _IN_SCHEMA_ORDER])
        if grad_out is None:
            grad_out = torch.zeros_like(out, dtype=problem.result_dtype())
        given = Upstream(grad_out, grad_lse, out, row_max, row_sum)
        wanted = ctx.needs_input_grad[: len(DIFFERENTIABLE)]
        return *gradients(ctx.operators, problem, given, wanted, *ctx.prefix), None, None, None


def gradients(
    operators: OperatorPair, problem: Problem, given: Upstream, wanted: Sequence[bool], *prefix: Any
) -> list[Tensor | None]:
    """Those of a problem's differentiable tensors that are `wanted`, and None for the others."""
    upstream = given.grad_out, given.grad_lse
    has_tangents = may_have_tangents() and (is_transformed(upstream) or has_tangent(upstream))
    if torch.is_grad_enabled() or has_tangents:
        if operators.why_only_once is not None:
            raise RuntimeError(operators.why_only_once)
        return _differentiable_grads(problem, wanted, *upstream)
    # The switch may have been turned on since forward ran, or was exported.
    if torch.are_deterministic_algorithms_enabled():
        problem.deterministic = True
    grads = operators.run_backward(problem, given, wanted[_MASK], *prefix)
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True)]


def _differentiable_grads(
    problem: Problem, wanted: Sequence[bool], grad_out: Tensor, grad_lse: Tensor | None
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
