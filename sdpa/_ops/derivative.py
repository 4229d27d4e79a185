"""The operator `derivative`: any derivative of attention, whose own derivatives are again itself.

It runs kernels where a backend has them, and otherwise the formula in blocks of rows.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.autograd import call_below_autograd
from sdpa._compat.compiler import never_compiled
from sdpa._compat.legacy_vmap import batch_at_level, is_legacy_batched, unbatch_innermost
from sdpa._compat.levels import apply_at_this_level, outer_levels
from sdpa._compat.modes import is_transformed
from sdpa._compat.operators import is_recording_graph
from sdpa._core import tally
from sdpa._core.derivative import Derivative, name_of, new_result
from sdpa._core.functions import Functions
from sdpa._core.options import FUNCTIONS, derivative_schema
from sdpa._core.problem import Problem
from sdpa._core.row_blocks import derivative_in_blocks
from sdpa._core.softmax import Softmax
from sdpa._core.transforms import arrives_with_tangent
from sdpa._ops import saving
from sdpa._ops.checks import check_derivative, check_forward, check_functions
from sdpa._ops.flops import forward_flops, register_flop_formulas
from sdpa._ops.fused_derivatives import run_kernels
from sdpa._ops.pair import PAIRS, OperatorPair
from sdpa._ops.vmap import fold_samples, map_by_loop

IN_BLOCKS = "the formula in blocks of rows"

# The operators that ran forward, a derivative of their problem, and their results.
Call = tuple[OperatorPair, Derivative, Softmax]

_library = torch.library.Library("sdpa", "FRAGMENT")
_library.define("derivative" + derivative_schema())
_operator = torch.ops.sdpa.derivative.default


def differentiate(
    operators: OperatorPair, derivative: Derivative, softmax: Softmax
) -> list[Tensor]:
    """The wanted results, which are differentiable."""
    inputs, directions = _join(operators, derivative, softmax), derivative.directions
    batched = [each for each in directions if each is not None and is_legacy_batched(each)]
    if not batched:
        return _operator(*inputs)
    level, samples = unbatch_innermost(batched)
    found = {id(each): x for each, x in zip(batched, samples, strict=True) if x is not None}
    dims = [0 if id(each) in found else None for each in directions]
    in_dims = (None, None, None, dims, *[None] * (len(inputs) - 4))
    inputs = (*inputs[:3], [found.get(id(each), each) for each in directions], *inputs[4:])
    info = SimpleNamespace(batch_size=len(next(iter(found.values()))))
    return [batch_at_level(each, 0, level) for each in _map(info, in_dims, *inputs)[0]]


def _join(operators: OperatorPair, derivative: Derivative, softmax: Softmax) -> tuple[Any, ...]:
    problem = derivative.problem
    own = operators.name, derivative.modes, list(derivative.wanted), list(derivative.directions)
    return *own, *softmax, *(problem.functions or Functions()), *problem.arguments()


def _split(inputs: Sequence[Any]) -> Call:
    kernels, modes, wanted, directions, out, row_max, row_sum, *rest = inputs
    if kernels not in PAIRS:
        raise RuntimeError(f"kernels must be one of {', '.join(PAIRS)}, got {kernels!r}")
    operators, problem = PAIRS[kernels], Problem(*rest[len(FUNCTIONS) :])
    if operators.takes_functions:
        problem.functions = Functions(*rest[: len(FUNCTIONS)])
    elif rest[0] or rest[1]:
        raise RuntimeError(f"the kernels {kernels} take no programs")
    return operators, Derivative(problem, modes, directions, wanted), Softmax(out, row_max, row_sum)


@never_compiled
def _compute(*inputs: Any) -> list[Tensor]:
    operators, derivative, softmax = _split(inputs)
    problem = derivative.problem
    check_derivative(derivative)
    if operators.has_kernel(problem, derivative.modes, derivative.wanted):
        return run_kernels(operators, derivative, softmax)
    check_forward(problem)
    check_functions(problem)

    def kind() -> tally.Kind:
        call = f"{tally.describe(problem)}, {name_of(derivative.modes)}"
        return tally.Kind("reference", call, f"no kernel has this derivative: {IN_BLOCKS}")

    with tally.counting(kind, problem.query, problem.key):
        return derivative_in_blocks(derivative)


def _below_autograd(operators: OperatorPair, derivative: Derivative, softmax: Softmax) -> Any:
    """Modes and subclasses get the kernels' operators. What may differentiate again gets ours."""
    inputs = _join(operators, derivative, softmax)
    if is_transformed(derivative.operands()):
        return outer_levels()(lambda: call_below_autograd(_operator, *inputs))
    is_fused = operators.has_kernel(derivative.problem, derivative.modes, derivative.wanted)
    return call_below_autograd(
        _compute if is_fused and not is_recording_graph() else _operator, *inputs
    )


@never_compiled
def _autograd_kernel(*inputs: Any) -> list[Tensor]:
    call = _split(inputs)
    operands = call[1].operands()
    is_tracked = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in operands
    )
    if is_tracked or arrives_with_tangent(operands):
        return list(apply_at_this_level(AttentionDerivative, *operands, call))
    return list(_below_autograd(*call))


class AttentionDerivative(torch.autograd.Function):
    """Takes a derivative's operands and then its call. Forward's results only save it work."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        (ctx.operators, derivative, softmax), for_outer_levels = inputs[-2:]
        ctx.modes, ctx.wanted = derivative.modes, derivative.wanted
        saving.save(ctx, derivative.problem, *softmax, *derivative.directions)
        return tuple(for_outer_levels(lambda: _below_autograd(ctx.operators, derivative, softmax)))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        derivative, softmax = _load(ctx)
        derivative = derivative.reverse(cotangents, ctx.needs_input_grad[:-2])
        return *derivative.spread(differentiate(ctx.operators, derivative, softmax)), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        derivative, softmax = _load(ctx)
        return tuple(differentiate(ctx.operators, derivative.forward(tangents[:-2]), softmax))


def _load(ctx: Any) -> tuple[Derivative, Softmax]:
    problem, tensors = saving.load(ctx)
    return Derivative(problem, ctx.modes, tensors[3:], ctx.wanted), Softmax(*tensors[:3])


def _fake(*inputs: Any) -> list[Tensor]:
    derivative = _split(inputs)[1]
    return [new_result(derivative.problem, role) for role in derivative.wanted_roles()]


def _map(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[list[Tensor], list[int]]:
    operators, derivative, softmax = _split(inputs)
    dims = (*in_dims[4:7], *in_dims[3]), in_dims[7 + len(FUNCTIONS) :]
    folded = fold_samples(info.batch_size, derivative, softmax, *dims)
    if folded is None:
        results = map_by_loop(lambda *x: differentiate(*_split(x)), info, in_dims, *inputs)[0]
    else:
        results = tuple(
            each.unflatten(0, folded[2]) for each in differentiate(operators, *folded[:2])
        )
    return list(results), [0] * len(results)


def _flops(*inputs: Any) -> int:
    """At most: each step keeps a product, and makes two more of its size."""
    derivative = _split(inputs)[1]
    return 3 ** len(derivative.modes) * forward_flops(*derivative.problem.arguments())


_library.impl(_operator, _compute, "CompositeExplicitAutograd")
_library.impl(_operator, _autograd_kernel, "Autograd")
torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_vmap(_operator, _map, lib=_library)
register_flop_formulas({_operator: _flops})
