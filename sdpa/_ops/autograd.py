"""The one derivative of every forward operator, in a backend or across ranks."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from sdpa._compat.compiler import never_compiled
from sdpa._compat.legacy_vmap import is_legacy_batched
from sdpa._compat.modes import is_tracing, is_transformed, may_be_transformed, may_have_tangents
from sdpa._core.broadcasts import snapshot
from sdpa._core.formula import reference_attention
from sdpa._core.functions import BLOCK_LISTS
from sdpa._core.options import DIFFERENTIABLE, NAMES, TENSORS
from sdpa._core.problem import Problem
from sdpa._core.softmax import Upstream
from sdpa._core.transforms import has_tangent
from sdpa._ops.pair import OperatorPair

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
        return operators.forward(*operators.forward_inputs(problem))
    return _differentiably(operators, problem)  # The dispatcher would only bring us there.


def autograd_kernel(operators: OperatorPair) -> Callable[..., Any]:
    """What the forward operator runs on the Autograd dispatch key.

    `torch.library.register_autograd` costs several times as much per call, cannot change the
    arguments of forward, and gives a dual tensor a silently zero tangent.
    """

    @never_compiled
    def kernel(*inputs: Any) -> Any:
        problem, prefix = operators.split(inputs)
        if may_have_tangents() and has_tangent([*inputs, *problem.captures()]):
            raise RuntimeError(f"{operators.forward} has no jvp: call it through sdpa.attention")
        return _differentiably(operators, problem, *prefix)

    return kernel


def _differentiably(operators: OperatorPair, problem: Problem, *prefix: Any) -> tuple[Tensor, ...]:
    if problem.needs_grad() and not torch.is_inference_mode_enabled():
        tensors = *_read_differentiable(problem), *problem.captures()
        return FusedAttention.apply(*tensors, operators, problem, prefix)
    return operators.run_forward(problem, *prefix)


class FusedAttention(torch.autograd.Function):
    """Takes the differentiable tensors and captures, the operators, the problem and a prefix."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        ctx.operators, given, ctx.prefix = inputs[-3:]
        problem = Problem(*given.arguments())
        problem.for_backward, functions = True, given.functions
        problem.functions, tensors = functions, _read_tensors(problem)
        ctx.functions = functions and functions.with_tensors([None] * len(BLOCK_LISTS))
        ctx.scalars, dtype = _read_scalars(problem), problem.result_dtype()
        # Backward subtracts `grad_out . out` from terms of nearly its size, so it needs `out`
        # before rounding.
        problem.wide_results = True
        out, row_max, row_sum = ctx.operators.run_forward(problem, *ctx.prefix)
        # Models cache masks and offsets during validation, and autograd cannot save those.
        saved = [
            snapshot(each) if each is not None and each.is_inference() else each
            for each in (tensors if functions is None else (*tensors, *functions.tensors()))
        ]
        ctx.save_for_backward(out, row_max, row_sum, *saved)
        ctx.mark_non_differentiable(row_sum)
        ctx.set_materialize_grads(False)
        return out if out.dtype == dtype else out.to(dtype), row_max, row_sum

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        grad_out, grad_lse, _ = upstream
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        saved = [*tensors[: len(_TENSORS)], *ctx.scalars]
        problem = Problem(*[saved[at] for at in _IN_SCHEMA_ORDER])
        if ctx.functions is not None:
            problem.functions = ctx.functions.with_tensors(tensors[len(_TENSORS) :])
        if grad_out is None:
            grad_out = torch.zeros_like(out, dtype=problem.result_dtype())
        given = Upstream(grad_out, grad_lse, out, row_max, row_sum)
        wanted = ctx.needs_input_grad[:-3]
        return *gradients(ctx.operators, problem, given, wanted, *ctx.prefix), None, None, None


def gradients(
    operators: OperatorPair, problem: Problem, given: Upstream, wanted: Sequence[bool], *prefix: Any
) -> list[Tensor | None]:
    """Those of a problem's differentiable tensors and captures that are `wanted`, or else None."""
    upstream = given.grad_out, given.grad_lse
    has_tangents = may_have_tangents() and (is_transformed(upstream) or has_tangent(upstream))
    is_batched = problem.functions is not None and any(
        each is not None and is_legacy_batched(each) for each in upstream
    )
    if torch.is_grad_enabled() or has_tangents or is_batched:
        if operators.why_only_once is not None:
            raise RuntimeError(operators.why_only_once)
        return _differentiable_grads(problem, wanted, *upstream)
    # The switch may have been turned on since forward ran, or was exported.
    if torch.are_deterministic_algorithms_enabled():
        problem.deterministic = True
    grads = operators.gradients(problem, given, wanted, *prefix)
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True)]


def _differentiable_grads(
    problem: Problem, wanted: Sequence[bool], grad_out: Tensor, grad_lse: Tensor | None
) -> list[Tensor | None]:
    """Gradients through the reference formula, for a backward that is itself differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of its own keeps each role's gradient apart when they share a tensor.
        given = zip((*_read_differentiable(problem), *problem.captures()), wanted, strict=True)
        views = [tensor[...] if is_wanted else tensor for tensor, is_wanted in given]
        inputs = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
        for name, view in zip(DIFFERENTIABLE, views, strict=False):
            setattr(problem, name, view)
        if problem.functions is not None:
            problem.functions = problem.functions._replace(captures=views[len(DIFFERENTIABLE) :])
        out, lse = reference_attention(problem)
    outputs, upstream = [out], [grad_out]
    if grad_lse is not None and lse.requires_grad:
        outputs, upstream = [out, lse], [grad_out, grad_lse]
    grads = iter(
        torch.autograd.grad(outputs, inputs, upstream, create_graph=create_graph, allow_unused=True)
    )
    return [next(grads) if is_wanted else None for is_wanted in wanted]
