"""A short way to the CPU kernel for eager calls without gradients.

A decode step's kernel can take less time than building and checking a `Problem`. This path never
refuses a call: whatever it cannot run, or anything is watching, goes the ordinary way.
"""

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from sdpa._backends.cpu import CPU
from sdpa._compat.modes import (
    has_dispatch_mode,
    is_profiling,
    is_tracing,
    may_be_transformed,
    may_have_tangents,
)
from sdpa._compat.operators import direct_call
from sdpa._core.options import UNBOUNDED
from sdpa._dispatch import forcing, tally

_NUMBERS = (float, int)
_NAME = "_short_forward"
_library = torch.library.Library("sdpa", "FRAGMENT")
_library.impl(_NAME, torch.library.fallthrough_kernel, "Autograd")
_call = direct_call(getattr(torch.ops.sdpa, _NAME).default)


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
) -> Tensor | None:
    """The output, or None if the call must go the ordinary way. The arguments are unchecked."""
    if (
        is_dynamo_compiling()
        or not (type(query) is type(key) is type(value) is Tensor and query.is_cpu)
        or not (mask is None or type(mask) is Tensor)
        or not (scale is None or type(scale) is float)
        or type(softcap) is not float
        or not (type(dropout_p) in _NUMBERS and dropout_p == 0)
        or (
            (
                query.requires_grad
                or key.requires_grad
                or value.requires_grad
                or (mask is not None and mask.requires_grad)
            )
            and is_grad_enabled()
        )
        or is_autocast_enabled("cpu")
        or may_be_transformed()
        or may_have_tangents()
        or has_dispatch_mode()
        or has_torch_function_unary(query)
        or is_tracing()
        or is_profiling()
        or tally.current is not None
        or (forcing.latest_log is not None and forcing.forced_name() not in (None, "cpu"))
        or (CPU.left_to_torch and query.dtype in CPU.left_to_torch)
    ):
        return None
    try:
        return _call(
            query,
            key,
            value,
            mask,
            scale,
            grouped,
            window_right,
            window_left,
            bottom_right,
            softcap,
        )
    except RuntimeError:
        return None  # The ordinary way serves the call, or words the error.
