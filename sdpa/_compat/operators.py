"""PyTorch's private operators, and what it does not tell in public about its own attention."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from sdpa._compat.probes import optional

# A `torch._ops.OpOverload`, such as `torch.ops.sdpa.attention_forward.default`.
Operator = Any

_ATEN = "torch:ops.aten"
_TRACING = "torch.fx.experimental.proxy_tensor"

# A route whose operator is None is left out.
MULTI_HEAD_ATTENTION = optional(f"{_ATEN}._native_multi_head_attention.default", None)
VARLEN_FORWARD = optional(f"{_ATEN}._flash_attention_forward.default", None)
VARLEN_BACKWARD = optional(f"{_ATEN}._flash_attention_backward.default", None)
VARLEN_FORWARD_INTO = optional(f"{_ATEN}._flash_attention_forward_no_dropout_inplace.default", None)
_FUSED_ON_CPU = optional(f"{_ATEN}._scaled_dot_product_flash_attention_for_cpu.default", None)

# The values of `SDPBackend`, most preferred first.
kernel_priorities: Callable[[], list[int]] = optional("torch:_C._get_sdp_priority_order", list)
chosen_kernel = optional("torch:_fused_sdp_choice", lambda *_, **__: None)
has_float16_tiles = optional("torch:cpu._is_amx_fp16_supported", lambda: False)
# A view that autograd does not know as one.
reshape_fresh = optional(f"{_ATEN}._unsafe_view.default", Tensor.view)

_call_boxed = optional("torch:_C._dispatch_call_boxed", None)
_any_handle = optional(f"{_ATEN}.relu.default._handle", None)


def direct_call(operator: Operator) -> Callable[..., Any]:
    """`operator`, less its search of every argument for `__torch_function__`."""
    if _call_boxed is None or _any_handle is None:
        return operator
    return partial(_call_boxed, operator._handle)


def is_recording_graph() -> bool:
    """Whether `make_fx` is tracing, as it does for `torch.compile` and `torch.export`."""
    tracing = sys.modules.get(_TRACING)
    return bool(tracing and tracing.get_proxy_mode())


def is_lowering_attention() -> bool:
    """Whether a tracer has been told to break PyTorch's fused attention into core operators."""
    if not is_recording_graph():
        return False
    tracing = sys.modules[_TRACING]
    # Some releases keep it in a global.
    table = getattr(tracing.get_proxy_mode(), "decomposition_table", None)
    return _FUSED_ON_CPU in (table or getattr(tracing, "CURRENT_DECOMPOSITION_TABLE", ()))
