"""The Autograd kernel of operators that have no derivative, where PyTorch's default gives zero."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from sdpa._compat.autograd import call_below_autograd
from sdpa._compat.compiler import never_compiled
from sdpa._compat.levels import apply_at_this_level
from sdpa._compat.operators import Operator
from sdpa._core.transforms import arrives_with_tangent


def refusing_kernel(operator: Operator) -> Callable[..., Any]:
    """It raises only once a derivative is asked for."""

    @never_compiled
    def kernel(*inputs: Any) -> Any:
        run = partial(call_below_autograd, operator, *inputs)
        flat = [x for each in inputs for x in (each if isinstance(each, list) else [each])]
        tensors = [each for each in flat if isinstance(each, Tensor)]
        if not (torch.is_grad_enabled() or arrives_with_tangent(tensors)):
            return run()
        return apply_at_this_level(NoDerivative, *tensors, operator, run)

    return kernel


class NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.operator, run, for_outer_levels = inputs[-3:]
        return tuple(for_outer_levels(run))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError(f"{ctx.operator} has no derivative: differentiate the forward operator")

    jvp = backward
