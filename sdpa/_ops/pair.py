"""A forward and a backward operator with the schemas of docs/ops.md, and how they are called."""

from itertools import repeat
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._compat.autograd import call_below_autograd
from sdpa._compat.modes import may_be_transformed
from sdpa._compat.operators import Operator
from sdpa._core.options import ARGUMENTS, NAMES
from sdpa._core.problem import Problem
from sdpa._core.softmax import Softmax, Upstream
from sdpa._ops.out_of_memory import with_memory_errors

_COMMON = NAMES.index("bottom_right") + 1
_RARE_DEFAULTS = tuple(each.default for each in ARGUMENTS[_COMMON:])
_rare_tensors = itemgetter(
    *[at for at, each in enumerate(ARGUMENTS) if at >= _COMMON and each.is_tensor]
)


class OperatorPair(NamedTuple):
    forward: Operator
    backward: Operator

    @staticmethod
    def named(namespace: str, name: str) -> "OperatorPair":
        """The operators `<name>_forward` and `<name>_backward`."""
        ops = getattr(torch.ops, namespace)
        forward, backward = (getattr(ops, f"{name}_{way}") for way in ("forward", "backward"))
        return OperatorPair(forward.default, backward.default)

    def call_forward(self, problem: Problem) -> Softmax:
        """Differentiable."""
        if torch.compiler.is_compiling():
            return Softmax(*self.forward(*problem.arguments()))
        arguments = _shortened(problem.arguments())
        # A batched tensor hides that it requires grad.
        if problem.needs_grad() or may_be_transformed():
            return Softmax(*with_memory_errors(problem, self.forward, *arguments))
        # This skips a round trip through Python.
        return Softmax(*with_memory_errors(problem, call_below_autograd, self.forward, *arguments))

    def call_backward(
        self, problem: Problem, upstream: Upstream, needs_mask_grad: bool, *prefix: Any
    ) -> tuple[Tensor, ...]:
        inputs = *prefix, *upstream, needs_mask_grad, *problem.arguments()
        return with_memory_errors(problem, self.backward, *inputs)


def split_backward_inputs(inputs: tuple[Any, ...]) -> tuple[Problem, Upstream, bool]:
    """What `call_backward` was given."""
    grad_out, grad_lse, out, row_max, row_sum, needs_mask_grad, *arguments = inputs
    return Problem(*arguments), Upstream(grad_out, grad_lse, out, row_max, row_sum), needs_mask_grad


def _shortened(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Leaves out the rarer arguments if all have their defaults: each costs time to convert."""
    has_no_tensor = all(map(is_, _rare_tensors(arguments), repeat(None)))  # `==` on one is slow.
    return (
        arguments[:_COMMON]
        if has_no_tensor and arguments[_COMMON:] == _RARE_DEFAULTS
        else arguments
    )
