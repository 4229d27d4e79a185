"""Lets an operator's Autograd kernel work under `torch.func`, one transform at a time.

PyTorch calls that kernel once for each open `grad` or `jvp`, innermost first, as it does for its
own operators. The public `Function.apply` would instead start over from the innermost transform,
which cannot be done from inside an operator, nor traced by `torch.compile`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from sdpa._compat.modes import is_transformed
from sdpa._compat.probes import Feature

LEVELS = Feature("running kernels under torch.func")
_allowing_one_level = LEVELS.needs("torch._functorch.utils:enable_single_level_autograd_function")
_OneLevelFunction = LEVELS.needs("torch.autograd.function:_SingleLevelFunction")
_forward_mode = LEVELS.needs("torch.autograd.forward_ad:_set_fwd_grad_enabled")
# What `call_below_autograd` does without it would hide the call from the outer transforms too.
LEVELS.needs("torch:_C._AutoDispatchBelowAutograd")

# Runs a function where the outer transforms see it.
ForOuterLevels = Callable[[Callable[[], Any]], Any]


def apply_at_this_level(function: type[torch.autograd.Function], *inputs: Any) -> Any:
    """`function.apply`, with a `ForOuterLevels` after the inputs.

    Its forward must compute through that, since `apply` turns both modes of autograd off.
    """
    if not is_transformed(inputs):
        return function.apply(*inputs, _call)
    LEVELS.require()
    with _allowing_one_level():
        return _for_one_level(function).apply(*inputs, outer_levels())


@cache
def _for_one_level(function: type[torch.autograd.Function]) -> Any:
    """The same methods in another class: from torch 2.14 on, every `Function` starts over."""
    methods = {name: vars(function)[name] for name in ("forward", "backward", "jvp")}
    return type(function.__name__, (_OneLevelFunction,), methods)


def outer_levels() -> ForOuterLevels:
    """Forward mode is off inside a `jvp` method too, which would hide its work from outer ones."""
    is_grad_enabled = torch.is_grad_enabled()

    def for_outer_levels(run: Callable[[], Any]) -> Any:
        with torch.set_grad_enabled(is_grad_enabled), _forward_mode(True):
            return run()

    return for_outer_levels


def _call(run: Callable[[], Any]) -> Any:
    return run()
