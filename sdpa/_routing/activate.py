"""The switch that routes PyTorch's own attention to this library."""

import threading
import warnings
from functools import cache

import torch
from torch.nn import attention as torch_attention

from sdpa._compat.compiler import key_compiled_code_on
from sdpa._routing import flex, function, multi_head, state, varlen
from sdpa._routing.state import routing

# Our name for `torch.nn.attention.activate_flash_attention_impl`.
_IMPL_NAME = "sdpa"

_lock = threading.RLock()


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
            _switch(False)


def activate() -> Activation:
    """Sends `torch.nn.functional.scaled_dot_product_attention` here, in every thread."""
    with _lock:
        _install_kernels()
        return Activation(_switch(True))


def deactivate() -> None:
    """Undoes `activate()`. Does nothing if it is not in force."""
    _switch(False)
    restore = getattr(torch_attention, "restore_flash_attention_impl", None)  # Not in torch 2.10.
    with _lock:
        if restore is not None and torch_attention.current_flash_attention_impl() == _IMPL_NAME:
            restore()


def _switch(is_active: bool) -> bool:
    """Returns what held before."""
    with _lock:
        was_active, routing.is_active = routing.is_active, is_active
        return was_active


@cache
def _install_kernels() -> torch.library.Library:
    """They stay for good, and ask `routing` on each call.

    The dispatcher reads its tables without a lock, so removing a kernel would free it under any
    thread that is about to run it.
    """
    key_compiled_code_on(state.__name__, "routing")
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for route in (function, multi_head, varlen, flex):
            route.register(library)
    return library


torch_attention.register_flash_attention_impl(_IMPL_NAME, register_fn=_ImplHandle)
