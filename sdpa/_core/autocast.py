"""Autocast, which the library applies once, above the operators."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from sdpa._compat.compiler import run_while_tracing
from sdpa._core.broadcasts import cast
from sdpa._core.problem import Problem


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on `tensor`'s device, or None if it is off there."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    is_on = (device == "cpu" or _has_autocast(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Switches autocast off on `tensor`'s device."""
    is_off = autocast_dtype(tensor) is None
    return nullcontext() if is_off else torch.autocast(tensor.device.type, enabled=False)


def cast_inputs(problem: Problem, dtype: torch.dtype) -> None:
    problem.query = cast_if_eligible(problem.query, dtype)
    if not problem.has_scales():
        problem.key = cast_if_eligible(problem.key, dtype)
        problem.value = cast_if_eligible(problem.value, dtype)
    # Unlike PyTorch, never round a mask: the kernels take float32 beside any dtype.
    if isinstance(problem.mask, Tensor) and problem.mask.dtype != dtype:
        problem.mask = cast_if_eligible(problem.mask, torch.float32)


def cast_if_eligible(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(tensor, dtype) if _is_eligible(tensor) else tensor


def dtype_after_autocast(tensor: Tensor) -> torch.dtype:
    dtype = autocast_dtype(tensor)
    return dtype if dtype is not None and _is_eligible(tensor) else tensor.dtype


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


@run_while_tracing
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)
