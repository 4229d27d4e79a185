"""Routes PyTorch's own attention to this library."""

import threading
import warnings

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from sdpa._api.dense import as_torch_returns, torch_problem
from sdpa._backends.pytorch import TORCH, why_torch_keeps_calls
from sdpa._compat.imports import never_compiled
from sdpa._core.normalise import normalise
from sdpa._dispatch import tally
from sdpa._dispatch.plan import choose, kind_of_call, run_on
from sdpa._dispatch.short_path import attend_if_plain
from sdpa._routing import multi_head as _multi_head_route
from sdpa._routing import varlen as _varlen_route
from sdpa._routing.compile_key import key_compiled_code_on_routing, routing

_TORCH_SDPA = torch.ops.aten.scaled_dot_product_attention.default
# PyTorch's operator decomposes above autograd. On these keys we see its own arguments instead,
# with a boolean mask still boolean.
_DISPATCH_KEYS = ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA")
_DECOMPOSITION = torch._C.DispatchKey.CompositeImplicitAutograd
# Our name for `torch.nn.attention.activate_flash_attention_impl`.
_IMPL_NAME = "sdpa"

_lock = threading.RLock()
_overrides: torch.library.Library | None = None


class Activation:
    """As a `with` block, restores the routing that held before `activate()`.

    Blocks may overlap, as in two threads. The last one to end restores it.
    """

    _open_blocks = 0
    _stays_active = False

    def __init__(self, was_active: bool) -> None:
        self._was_active = was_active

    def __enter__(self) -> None:
        with _lock:
            was_active = activate()._was_active and self._was_active
            if Activation._open_blocks == 0 or not was_active:
                Activation._stays_active = was_active
            Activation._open_blocks += 1

    def __exit__(self, *exception: object) -> None:
        with _lock:
            Activation._open_blocks -= 1
            if Activation._open_blocks == 0 and not Activation._stays_active:
                deactivate()


class _ImplHandle:
    """What PyTorch's registry of flash attention implementations holds while ours is active."""

    def __init__(self) -> None:
        self._was_active = activate()._was_active

    def remove(self) -> None:
        if not self._was_active:
            _remove_overrides()


def activate() -> Activation:
    """Sends `torch.nn.functional.scaled_dot_product_attention` here, in every thread."""
    global _overrides
    with _lock:
        was_active = _overrides is not None
        if not was_active:
            key_compiled_code_on_routing()
            library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for dispatch_key in _DISPATCH_KEYS:
                    library.impl(_TORCH_SDPA, _routed_sdpa, dispatch_key)
                _varlen_route.register(library)
                _multi_head_route.register(library)
            _overrides = library
            _tell_tracers(is_active=True)
    return Activation(was_active)


def deactivate() -> None:
    """Undoes `activate()`. Does nothing if it is not in force."""
    _remove_overrides()
    restore = getattr(torch_attention, "restore_flash_attention_impl", None)  # Not in torch 2.10.
    if restore is not None and torch_attention.current_flash_attention_impl() == _IMPL_NAME:
        restore()


def _remove_overrides() -> None:
    global _overrides
    with _lock:
        if _overrides is not None:
            _overrides._destroy()
            _overrides = None
            _tell_tracers(is_active=False)


def _tell_tracers(is_active: bool) -> None:
    routing.is_active = is_active
    # In inference mode, a dispatch mode such as `FlopCounterMode` decomposes before those keys.
    if is_active:
        _TORCH_SDPA.py_kernels.setdefault(_DECOMPOSITION, _routed_sdpa)
    elif _TORCH_SDPA.py_kernels.get(_DECOMPOSITION) is _routed_sdpa:
        del _TORCH_SDPA.py_kernels[_DECOMPOSITION]
    _TORCH_SDPA._dispatch_cache.clear()  # Tracers dispatch in Python, and remember the kernel.


def _why_context_parallel(query: Tensor, key: Tensor) -> str | None:
    """PyTorch's `context_parallel` passes reordered shards, which only its own kernels undo."""
    for tensor in (query, key):
        if type(tensor) is not Tensor:
            for placement in getattr(tensor, "placements", ()):
                if placement.is_shard(tensor.dim() - 2):
                    return "PyTorch keeps DTensors that are sharded by length"
    return None


@never_compiled
def _routed_sdpa(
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
    reason = why_torch_keeps_calls() or _why_context_parallel(query, key)
    if reason is None:
        out = attend_if_plain(*arguments, scale, enable_gqa, False)
        if out is not None:
            return out
        problem = torch_problem(*arguments, scale, enable_gqa)
        lead = normalise(problem)
        chosen = choose(problem)
        if chosen is not TORCH:  # Its `run` would come back here.
            return as_torch_returns(run_on(chosen, problem, lead)[0])

    def kind() -> tally.Kind:
        if reason is None:
            return kind_of_call(TORCH, problem)
        return tally.Kind(TORCH.name, "scaled_dot_product_attention", reason)

    with tally.counting(kind, query, key):
        return _TORCH_SDPA._op_dk(_DECOMPOSITION, *arguments, scale=scale, enable_gqa=enable_gqa)


torch_attention.register_flash_attention_impl(_IMPL_NAME, register_fn=_ImplHandle)
