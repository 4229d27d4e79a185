"""A short way to the CPU kernels for simple eager calls.

A decode step's kernel can take less time than building and checking a `Problem`. This path never
refuses a call: whatever it cannot run, or anything is watching, goes the ordinary way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled, is_inference_mode_enabled
from torch.func import debug_unwrap

from sdpa._backends.cpu import CPU
from sdpa._compat.modes import (
    is_watched,
    may_autocast,
)
from sdpa._compat.operators import direct_call
from sdpa._core import tally
from sdpa._core.options import DIFFERENTIABLE, UNBOUNDED
from sdpa._core.problem import Problem, default_scale
from sdpa._core.softmax import Upstream
from sdpa._dispatch import forcing
from sdpa._ops.autograd import gradients

_NUMBERS = (float, int)
_library = torch.library.Library("sdpa", "FRAGMENT")


def _unseen_by_autograd(name: str) -> Callable[..., Any]:
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return direct_call(getattr(torch.ops.sdpa, name).default)


_forward = _unseen_by_autograd("_short_forward")
_forward_for_backward = _unseen_by_autograd("_short_forward_for_backward")
_backward = _unseen_by_autograd("_short_backward")


def try_short_path(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    scale: float | None,
    grouped: bool,
    window_right: int,
    window_left: int = UNBOUNDED,
    bottom_right: bool = False,
    softcap: float = 0.0,
    may_train: bool = True,
) -> Tensor | None:
    """The output, or None if the call must go the ordinary way. The arguments are unchecked."""
    if (
        is_watched(query)
        or not (type(key) is type(value) is Tensor and query.is_cpu)
        or not (mask is None or type(mask) is Tensor)
        or not (scale is None or type(scale) is float)
        or type(softcap) is not float
        or not (type(dropout_p) in _NUMBERS and dropout_p == 0)
        or (mask is not None and mask.requires_grad and is_grad_enabled())
        or (may_autocast() and is_autocast_enabled("cpu"))
        or tally.current is not None
        or (forcing.latest_log is not None and forcing.forced_name() not in (None, "cpu"))
        or (CPU.left_to_torch and query.dtype in CPU.left_to_torch)
    ):
        return None
    arguments = (
        query, key, value, mask, scale, grouped, window_right, window_left, bottom_right, softcap,
    )  # fmt: skip
    trains = (query.requires_grad or key.requires_grad or value.requires_grad) and is_grad_enabled()
    if trains and not (may_train and _can_be_saved(arguments[:4])):
        return None
    try:
        if not trains:
            return _forward(*arguments)
        results = _forward_for_backward(*arguments)
    except RuntimeError:
        return None  # The ordinary way serves the call, or words the error.
    return None if results[0] is None else _apply(query, key, value, arguments, results)


def _can_be_saved(tensors: tuple[Tensor | None, ...]) -> bool:
    """Not so in inference mode, nor if one was made there or has escaped from a transform."""
    for tensor in tensors:
        if tensor is not None and (tensor.is_inference() or debug_unwrap(tensor) is not tensor):
            return False
    return not is_inference_mode_enabled()


class _ShortAttention(torch.autograd.Function):
    """Ties the results of `_short_forward_for_backward` to its query, key and value."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, _key: Tensor, _value: Tensor, *call: Any) -> Tensor:
        arguments, results = call
        # The ordinary way saves the same, so a checkpoint may recompute by either.
        ctx.save_for_backward(*results, *arguments[:4])
        ctx.scalars, out = arguments[4:], results[0]
        return out if out.dtype is query.dtype else out.to(query.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Any) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        if not (is_watched(grad_out) or is_grad_enabled()):
            grads = _backward(grad_out, *saved, *ctx.scalars)
            return tuple([grads[at] if is_needed else None for at, is_needed in enumerate(needs)])
        *results, query, key, value, mask = saved
        scale, _, right, left, bottom_right, softcap = ctx.scalars
        scale = default_scale(query) if scale is None else scale
        problem = Problem(query, key, value, scale, mask, left, right, bottom_right)
        problem.softcap, problem.for_backward = softcap, True
        wanted = [*needs[:3], *[False] * (len(DIFFERENTIABLE) - 3)]
        grads = gradients(CPU.operators, problem, Upstream(grad_out, None, *results), wanted)
        return *grads[:3], None, None


# `Function.apply` spends microseconds on `torch.func` transforms, which never come this way.
_apply = super(torch.autograd.Function, _ShortAttention).apply
