"""A forward and a backward operator with the schemas of docs/ops.md."""

from typing import Any

import torch
from torch import Tensor

from sdpa._compat.autograd import call_below_autograd
from sdpa._compat.operators import Operator, direct_call
from sdpa._core.problem import Problem
from sdpa._core.softmax import Upstream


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

    def run_forward(self, problem: Problem, *prefix: Any) -> tuple[Tensor, ...]:
        """`(out, row_max, row_sum)`, unseen by autograd."""
        try:
            return call_below_autograd(self._direct_forward, *prefix, *problem.arguments())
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
