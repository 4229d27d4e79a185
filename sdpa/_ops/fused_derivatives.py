"""First and second derivatives, from three kernels: backward, the tangent and backward's tangent.

Write B(g) for the gradients given the cotangents g, and T(t) for the tangents of the results given
those of the variables. Each is the other's transpose. H(g, t), the tangent of B(g), is a symmetric
matrix times t. So it is also the gradient of B(g) given t, and that of T(t) given g.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sdpa._core.broadcasts import cast
from sdpa._core.derivative import OUT, Derivative, Tensors, new_result, roles_of, shape_of
from sdpa._core.options import DIFFERENTIABLE
from sdpa._core.problem import Problem
from sdpa._core.softmax import Softmax, Upstream
from sdpa._ops.pair import OperatorPair

_MASK = DIFFERENTIABLE.index("mask")


def run_kernels(operators: OperatorPair, derivative: Derivative, softmax: Softmax) -> list[Tensor]:
    """The wanted results of a derivative for which the operators have kernels."""
    problem, directions, wanted = derivative.problem, derivative.directions, derivative.wanted
    kernels, count = _Kernels(operators, problem, softmax), len(problem.variables())
    results: Tensors
    match derivative.modes:
        case "r":
            results = kernels.gradients(directions, wanted)
        case "f":
            results = kernels.tangents(directions)[:2]
        case "rr":
            g, t = directions[:2], directions[2:]
            moved = kernels.tangents(t, problem.wide_results or any(wanted[:count]))
            results = *kernels.moved_gradients(g, t, moved, wanted[:count]), *moved[:2]
        case "fr":
            t, g = directions[:count], directions[count:]
            first, second = wanted[:count], wanted[count:]
            moved = kernels.tangents(t if any(first) else (), wide=True)
            results = *kernels.moved_gradients(g, t, moved, first), *kernels.gradients(g, second)
        case _:  # "rf"
            g, t, moved_g = directions[:2], directions[2:-2], directions[-2:]
            if _are_zero(t):
                results = kernels.gradients(moved_g, wanted)
            else:
                results = kernels.moved_gradients(g, t, kernels.tangents(t, True), wanted, moved_g)

    finished = []
    roles = roles_of(problem, derivative.modes).results
    for role, result, is_wanted in zip(roles, results, wanted, strict=True):
        if is_wanted and result is None:
            finished.append(new_result(problem, role).zero_())
        elif is_wanted and result is not None:
            finished.append(result.to(problem.result_dtype()) if role == OUT else result)
    return finished


class _Kernels:
    """They skip what is zero or not wanted, and give None for it."""

    def __init__(self, operators: OperatorPair, problem: Problem, softmax: Softmax) -> None:
        self._operators, self._problem, self._softmax = operators, problem, softmax

    def gradients(self, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        if _are_zero(cotangents) or not any(wanted):
            return [None] * len(wanted)
        upstream = Upstream(*self._cotangents(cotangents), *self._softmax)
        return self._operators.gradients(self._problem, upstream, wanted)

    def tangents(self, tangents: Tensors, wide: bool = False) -> Tensors:
        """Of `out` and the LSE, and then the kernel's own `row_max` and `row_sum`."""
        if _are_zero(tangents):
            return [None] * 4
        problem = replace(self._problem, wide_results=True) if wide else self._problem
        inputs = self._softmax.out, *self._like_variables(tangents), *problem.arguments()
        return self._operators.others.tangent(*inputs)

    def moved_gradients(
        self,
        cotangents: Tensors,
        tangents: Tensors,
        moved: Tensors,
        wanted: Sequence[bool],
        moved_cotangents: Tensors = (None, None),
    ) -> Tensors:
        """H(cotangents, tangents) + B(moved_cotangents). `moved` is `self.tangents(tangents)`."""
        if _are_zero(tangents) or not any(wanted):
            return [None] * len(wanted)
        return self._operators.others.backward_tangent(
            *(*self._cotangents(cotangents), self._softmax.out, *moved[2:], wanted[_MASK]),
            *(*moved_cotangents, *moved[:2], *self._like_variables(tangents)),
            *self._problem.arguments(),
        )

    def _cotangents(self, given: Tensors) -> tuple[Tensor, Tensor | None]:
        grad_out, grad_lse = given
        if grad_out is None:
            grad_out = self._problem.query.new_zeros(()).expand(shape_of(self._problem, OUT))
        return grad_out, grad_lse

    def _like_variables(self, tangents: Tensors) -> Tensors:
        """A dual tensor's tangent may have any dtype. A float32 one need not be rounded."""
        is_narrow = self._problem.query.dtype != torch.float64
        return [
            tangent
            if tangent is None or variable is None or (is_narrow and tangent.dtype == torch.float32)
            else cast(tangent, variable.dtype if is_narrow else torch.float64)
            for tangent, variable in zip(tangents, self._problem.variables(), strict=True)
        ]


def _are_zero(tensors: Tensors) -> bool:
    return all(each is None for each in tensors)
