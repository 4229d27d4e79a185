"""A forward and a backward operator with the schemas of docs/ops.md."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._compat.autograd import call_below_autograd
from sdpa._compat.operators import Operator, direct_call
from sdpa._core.derivative import new_result
from sdpa._core.functions import Functions
from sdpa._core.options import BACKWARD_RESULTS, DIFFERENTIABLE, FUNCTIONS
from sdpa._core.problem import Problem
from sdpa._core.programs.derivative import gradient_program
from sdpa._core.softmax import Upstream

_MASK, _SLOPES = DIFFERENTIABLE.index("mask"), DIFFERENTIABLE.index("alibi_slopes")


class OtherDerivatives(NamedTuple):
    """The operators, by the ends of their names, that a backend may have beside its pair."""

    backward_with_slopes: Operator = None
    tangent: Operator = None
    backward_tangent: Operator = None


class OperatorPair:
    """The operators `<name>_forward` and `<name>_backward`.

    Both may take `prefix_length` arguments of their own first, such as the name of a group. With
    `why_only_once`, they have no second derivative.
    """

    takes_functions = False
    others = OtherDerivatives()
    others_need_cpu = False  # The CUDA kernels join the CPU's pair, and only that.

    def __init__(
        self, namespace: str, name: str, prefix_length: int = 0, why_only_once: str | None = None
    ) -> None:
        ops = getattr(torch.ops, namespace)
        self.forward: Operator = getattr(ops, f"{name}_forward").default
        self.backward: Operator = getattr(ops, f"{name}_backward").default
        self.name = f"{namespace}::{name}"
        self.prefix_length, self.why_only_once = prefix_length, why_only_once
        self._direct_forward = direct_call(self.forward)
        self._direct_backward = direct_call(self.backward)

    def has_kernel(self, problem: Problem, modes: str, wanted: Sequence[bool]) -> bool:
        """For the derivative with these modes and wanted results."""
        if problem.has_scales() or problem.is_indirect():
            return False
        others = self.others
        if self.others_need_cpu and not (problem.query.is_cpu or problem.query.is_meta):
            others = OtherDerivatives()
        if modes == "r":
            return not wanted[_SLOPES] or others.backward_with_slopes is not None
        if modes == "f":
            return others.tangent is not None
        return modes in ("rr", "rf", "fr") and others.backward_tangent is not None

    def forward_inputs(self, problem: Problem, *prefix: Any) -> tuple[Any, ...]:
        return *prefix, *problem.arguments()

    def split(self, inputs: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
        """The problem and the prefix that `forward_inputs` was given."""
        return Problem(*inputs[self.prefix_length :]), inputs[: self.prefix_length]

    def run_forward(self, problem: Problem, *prefix: Any) -> tuple[Tensor, ...]:
        """`(out, row_max, row_sum)`, unseen by autograd."""
        try:
            return call_below_autograd(self._direct_forward, *self.forward_inputs(problem, *prefix))
        except RuntimeError as error:
            _raise_if_out_of_memory(error, problem.query)
            raise

    def run_backward(
        self, problem: Problem, upstream: Upstream, needs_mask_grad: bool, *prefix: Any
    ) -> tuple[Tensor, ...]:
        inputs = *prefix, *upstream, needs_mask_grad, *problem.arguments()
        if torch.compiler.is_compiling():
            return self.backward(*inputs)
        try:
            return call_below_autograd(self._direct_backward, *inputs)
        except RuntimeError as error:
            _raise_if_out_of_memory(error, problem.query)
            raise

    def gradients(
        self, problem: Problem, upstream: Upstream, wanted: Sequence[bool], *prefix: Any
    ) -> Sequence[Tensor | None]:
        """Of the problem's variables. Only the `wanted` ones hold."""
        if wanted[_SLOPES]:
            return self.others.backward_with_slopes(*upstream, wanted[_MASK], *problem.arguments())
        return *self.run_backward(problem, upstream, wanted[_MASK], *prefix), None


class FlexOperatorPair(OperatorPair):
    """Operators that take a problem's `functions` first."""

    takes_functions = True

    def forward_inputs(self, problem: Problem, *prefix: Any) -> tuple[Any, ...]:
        assert problem.functions is not None
        return *problem.functions, *problem.arguments()

    def split(self, inputs: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
        functions = Functions(*inputs[: len(FUNCTIONS)])
        return replace(Problem(*inputs[len(FUNCTIONS) :]), functions=functions), ()

    def gradients(
        self, problem: Problem, upstream: Upstream, wanted: Sequence[bool], *prefix: Any
    ) -> Sequence[Tensor | None]:
        functions, wanted_captures = problem.functions, wanted[len(DIFFERENTIABLE) :]
        assert functions is not None
        program = functions.read(functions.score_program, "score", upstream.row_max.dtype)
        learned = frozenset([at for at, is_wanted in enumerate(wanted_captures) if is_wanted])
        gradient = None if program is None else gradient_program(program, learned)
        words = () if gradient is None else gradient.words()
        results = self.run_backward(problem, upstream, wanted[_MASK], *functions, words)
        grads = [*results[: len(BACKWARD_RESULTS)], None, *results[len(BACKWARD_RESULTS) :]]
        # A capture may only steer the function, as in a comparison.
        for at in learned - (set() if gradient is None else gradient.accumulated()):
            grads[len(DIFFERENTIABLE) + at] = new_result(problem, at).zero_()
        return grads


# The backends' pairs, by name.
PAIRS: dict[str, OperatorPair] = {}


def split_flex_backward_inputs(
    inputs: tuple[Any, ...],
) -> tuple[Problem, Sequence[int], Upstream, bool]:
    """The problem with its functions, the gradient program's words, and the rest as below."""
    problem, upstream, needs_mask_grad = split_backward_inputs(inputs[len(FUNCTIONS) + 1 :])
    problem.functions = Functions(*inputs[: len(FUNCTIONS)])
    return problem, inputs[len(FUNCTIONS)], upstream, needs_mask_grad


def split_backward_inputs(inputs: tuple[Any, ...]) -> tuple[Problem, Upstream, bool]:
    """What `run_backward` was given."""
    grad_out, grad_lse, out, row_max, row_sum, needs_mask_grad, *arguments = inputs
    return Problem(*arguments), Upstream(grad_out, grad_lse, out, row_max, row_sum), needs_mask_grad


def _raise_if_out_of_memory(error: RuntimeError, query: Tensor) -> None:
    """Gives it back the type that callers catch. The stable ABI has only `RuntimeError`."""
    if str(error).startswith("sdpa: CUDA out of memory."):
        # After a fault on the device allocations fail too, and a smaller batch would not help.
        if query.is_cuda and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(query.device)
        raise torch.OutOfMemoryError(str(error)) from None
