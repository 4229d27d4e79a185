"""The route of `torch.nn.functional.scaled_dot_product_attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa._api.drop_in import TorchCall, suit_torchs_cpu_kernel
from sdpa._backends.pytorch import TORCH
from sdpa._compat.compiler import KEYED_CODE, is_fake, never_compiled
from sdpa._compat.nested import ragged_dim, wrap_jagged_attention
from sdpa._compat.operators import is_lowering_attention
from sdpa._core import tally
from sdpa._core.autocast import autocast_dtype
from sdpa._core.options import UNBOUNDED
from sdpa._core.symbolic import always
from sdpa._dispatch.forcing import forced_name
from sdpa._dispatch.short_path import try_short_path
from sdpa._routing.state import NOT_ACTIVE, routing

_NAME = "scaled_dot_product_attention"


def register(library: torch.library.Library) -> None:
    """Stands in for PyTorch's decomposition, and so sees a boolean mask while it is still boolean.

    A kernel on the CPU's own key would tell tracers that the operator must not be decomposed.
    """
    operator = getattr(torch.ops.aten, _NAME).default
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)  # A decomposition does not read them.
    native = partial(torch.library.get_kernel(operator, "CPU").call_boxed, keys)
    library.impl(operator, partial(_route, native), "CompositeImplicitAutograd")
    library.impl(operator, partial(_route_under_vmap, native), "FuncTorchVmapMode")
    wrap_jagged_attention(lambda jagged: partial(_route, jagged))


@never_compiled
def _route_under_vmap(
    native: Callable[..., Tensor], query: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    """vmap has a copy of the decomposition. Autocast acts on that copy's steps, not its inputs."""
    if autocast_dtype(query) is not None:
        return native(query, *arguments, **options)
    return _route(native, query, *arguments, **options)


@never_compiled
def _route(
    native: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    reason = routing.why_not()
    if reason is None:
        right = 0 if is_causal else UNBOUNDED
        # It saves the tensors themselves, so it trains only where PyTorch would do the same.
        may_train = (
            query.requires_grad
            and attn_mask is None
            and type(query) is type(key) is type(value) is Tensor
            and not (query.is_nested or key.is_nested or value.is_nested)
            and suit_torchs_cpu_kernel(query, key, value, enable_gqa)
        )
        out = try_short_path(
            query, key, value, attn_mask, dropout_p, scale, enable_gqa, right, may_train=may_train
        )
        if out is not None:
            return out
    is_strided_nested = ragged_dim(query) is None and query.is_nested
    if reason is NOT_ACTIVE or is_strided_nested or not (query.is_cpu or query.is_cuda):
        return native(*arguments, scale=scale, enable_gqa=enable_gqa)

    if reason is None:
        reason = (
            _why_tracer_keeps_call(query)
            or _why_context_parallel(query, key)
            or _why_empty(query, key, value)
        )
    kind: Callable[[], tally.Kind]
    if reason is not None:
        kind = partial(tally.Kind, TORCH.name, _NAME, reason)
    else:
        try:
            call = TorchCall(*arguments, scale, enable_gqa)
        except RuntimeError as refusal:
            if forced_name() not in (None, TORCH.name):
                raise
            # PyTorch takes more than we do, and words its own errors.
            kind = partial(tally.Kind, TORCH.name, _NAME, str(refusal))
        else:
            if call.plan.backend is not TORCH:  # Its `run` would come back here.
                return call.run_on_copies()
            kind = call.plan.kind
    with tally.counting(kind, query, key):
        return native(*arguments, scale=scale, enable_gqa=enable_gqa)


def _why_tracer_keeps_call(query: Tensor) -> str | None:
    if is_lowering_attention() or (type(query) is not Tensor and torch.compiler.is_exporting()):
        return "the program is being lowered to PyTorch's own operators"
    return KEYED_CODE.why_not if KEYED_CODE.why_not and is_fake(query) else None


def _why_empty(*inputs: Tensor) -> str | None:
    """There is no work to speed up, and PyTorch has its own rules for the result's shape."""
    is_empty = any(not each.is_nested and always(each.numel() == 0) for each in inputs)
    return "an input is empty" if is_empty else None


def _why_context_parallel(query: Tensor, key: Tensor) -> str | None:
    """PyTorch's `context_parallel` passes reordered shards, which only its own kernels undo."""
    for tensor in (query, key):
        if type(tensor) is not Tensor:
            for placement in getattr(tensor, "placements", ()):
                if placement.is_shard(tensor.dim() - 2):
                    return "PyTorch keeps DTensors that are sharded by length"
    return None
