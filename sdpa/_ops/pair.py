"""A forward and a backward operator with the schemas of docs/ops.md."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.autograd import call_below_autograd
from sdpa._compat.operators import Operator, direct_call
from sdpa._core.functions import Functions
from sdpa._core.options import DIFFERENTIABLE, FUNCTIONS
from sdpa._core.problem import Problem
from sdpa._core.programs.derivative import gradient_program
from sdpa._core.softmax import Upstream

_MASK = DIFFERENTIABLE.index("mask")


class OperatorPair:
    """The operators `<name>_forward` and `<name>_backward`.

    Both may take `prefix_length` arguments of their own first, such as the name of a group. With
    `why_only_once`, they have no second derivative.
    """

    def __init__(
        self, namespace: str, name: str, prefix_length: int = 0, why_only_once: str | None = None
    ) -> None:
        ops = getattr(torch.ops, namespace)
        self.forward: Operator = getattr(ops, f"{name}_forward").default
        self.backward: Operator = getattr(ops, f"{name}_backward").default
        self.prefix_length, self.why_only_once = prefix_length, why_only_once
        self._direct_forward = direct_call(self.forward)
        self._direct_backward = direct_call(self.backward)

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
            return self._direct_backward(*inputs)
        except RuntimeError as error:
            _raise_if_out_of_memory(error, problem.query)
            raise

    def gradients(
        self, problem: Problem, upstream: Upstream, wanted: Sequence[bool], *prefix: Any
    ) -> Sequence[Tensor]:
        """Of the differentiable arguments and then the captures. Only the `wanted` ones hold."""
        return self.run_backward(problem, upstream, wanted[_MASK], *prefix)


class FlexOperatorPair(OperatorPair):
    """Operators that take a problem's `functions` first."""

    def forward_inputs(self, problem: Problem, *prefix: Any) -> tuple[Any, ...]:
        assert problem.functions is not None
        return *problem.functions, *problem.arguments()

    def split(self, inputs: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
        functions = Functions(*inputs[: len(FUNCTIONS)])
        return replace(Problem(*inputs[len(FUNCTIONS) :]), functions=functions), ()

    def gradients(
        self, problem: Problem, upstream: Upstream, wanted: Sequence[bool], *prefix: Any
    ) -> Sequence[Tensor]:
        functions, wanted_captures = problem.functions, wanted[len(DIFFERENTIABLE) :]
        assert functions is not None
        program = functions.read(functions.score_program, "score", upstream.row_max.dtype)
        learned = frozenset([at for at, is_wanted in enumerate(wanted_captures) if is_wanted])
        gradient = None if program is None else gradient_program(program, learned)
        words = () if gradient is None else gradient.words()
        grads = list(self.run_backward(problem, upstream, wanted[_MASK], *functions, words))
        # A capture may only steer the function, as in a comparison.
        for at in learned - (set() if gradient is None else gradient.accumulated()):
            grads[len(DIFFERENTIABLE) + at] = torch.zeros_like(functions.captures[at])
        return grads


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
