"""Routes PyTorch's own attention to this library."""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from sdpa import _varlen_route
from sdpa._api import torch_problem
from sdpa._backends.pytorch import TORCH
from sdpa._composite import normalise
from sdpa._dispatch import choose, run_on

_TORCH_SDPA = torch.ops.aten.scaled_dot_product_attention.default
# PyTorch's operator decomposes above autograd. On these keys we see its own arguments instead,
# with a boolean mask still boolean.
_DISPATCH_KEYS = ("CPU", "AutogradCPU")

_lock = threading.Lock()
_overrides: torch.library.Library | None = None


class Activation:
    """As a `with` block, restores the routing that held before `activate()`."""

    def __init__(self, was_active: bool) -> None:
        self._was_active = was_active

    def __enter__(self) -> None:
        activate()

    def __exit__(self, *exception: object) -> None:
        if not self._was_active:
            deactivate()


def activate() -> Activation:
    """Sends `torch.nn.functional.scaled_dot_product_attention` here, in every thread."""
    global _overrides
    with _lock:
        was_active = _overrides is not None
        if not was_active:
            library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for dispatch_key in _DISPATCH_KEYS:
                    library.impl(_TORCH_SDPA, _routed_sdpa, dispatch_key)
                _varlen_route.register(library)
            _overrides = library
    return Activation(was_active)


def deactivate() -> None:
    """Undoes `activate()`. Does nothing if it is not in force."""
    global _overrides
    with _lock:
        if _overrides is not None:
            _overrides._destroy()
            _overrides = None


def _routed_sdpa(*arguments: Any, **options: Any) -> Tensor:
    problem = torch_problem(*arguments, **options)
    lead = normalise(problem)
    chosen = choose(problem)
    if chosen is TORCH:  # Its `run` would come back here.
        return _TORCH_SDPA.decompose(*arguments, **options)
    return run_on(chosen, problem, lead)[0]
