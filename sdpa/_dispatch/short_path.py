"""A short way to the CPU kernel for eager calls without gradients.

A decode step's kernel can take less time than building and checking a `Problem`. This path never
refuses a call: whatever it cannot run, or anything is watching, goes the ordinary way.
"""

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from sdpa._backends.cpu import CPU
from sdpa._dispatch import tally
from sdpa._dispatch.forcing import forced_name

_PLAIN_FORWARD = torch.ops.sdpa._plain_forward.default
_library = torch.library.Library("sdpa", "FRAGMENT")
_library.impl(_PLAIN_FORWARD, torch.library.fallthrough_kernel, "Autograd")
_call = _PLAIN_FORWARD._op


def attend_if_plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    bottom_right: bool,
) -> Tensor | None:
    """The output, or None if the call is not plain. The arguments are unchecked."""
    if (
        is_compiling()
        or not (type(query) is type(key) is type(value) is Tensor and query.is_cpu)
        or not (mask is None or type(mask) is Tensor)
        or not (scale is None or type(scale) is float)
        or not (type(dropout_p) in (float, int) and dropout_p == 0)
        or (
            (
                query.requires_grad
                or key.requires_grad
                or value.requires_grad
                or (mask is not None and mask.requires_grad)
            )
            and is_grad_enabled()
        )
        or _is_any_autocast_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _is_tracing()
        or _profiler_enabled()
        or tally.current is not None
        or forced_name() not in (None, "cpu")
        or (CPU.left_to_torch and query.dtype in CPU.left_to_torch)
    ):
        return None
    try:
        return _call(query, key, value, mask, causal, grouped, scale, bottom_right)
    except RuntimeError:
        return None  # The ordinary way serves the call, or words the error.
