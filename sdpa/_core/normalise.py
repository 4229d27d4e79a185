"""Differentiable tensor code between a caller's problem and what an operator takes."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa._core.checks import Shape, check_inputs, check_options
from sdpa._core.problem import Problem, Result, accumulation_dtype

# Float32 arithmetic breaks down beyond this cap and its inverse, which act like any more extreme.
_LARGEST_CAP = 2.0**100


def normalise(problem: Problem) -> Shape | None:
    """Checks `problem` and brings it, in place, to the form that the operators take.

    Returns the leading shape that `unfold` must give the results, or None if they need none.
    """
    if torch._C._is_any_autocast_enabled():
        _autocast(problem)
    if torch.are_deterministic_algorithms_enabled():
        problem.deterministic = True
    if problem.is_nested():
        return None  # They have no shape to check. Only PyTorch serves them.

    lead = check_inputs(problem)
    check_options(problem, lead)
    if lead is not None:
        _fold(problem, lead)
    if problem.mask is not None and problem.mask.dim() < 4:
        problem.mask = _as_4d(problem.mask)
    if problem.scale is None:
        problem.scale = 1 / math.sqrt(problem.query.shape[3] or 1)
    if problem.softcap and not 1 / _LARGEST_CAP <= problem.softcap <= _LARGEST_CAP:
        problem.softcap = _LARGEST_CAP if problem.softcap > 1 else 1 / _LARGEST_CAP
    if problem.alibi_slopes is not None:
        slopes = problem.alibi_slopes.to(accumulation_dtype(problem.query.dtype))
        problem.alibi_slopes = slopes if slopes.dim() == 2 else slopes[None]
    if problem.sinks is not None:
        problem.sinks = problem.sinks.to(accumulation_dtype(problem.query.dtype))
    return lead


def unfold(result: Result, lead: Shape) -> Result:
    """Replaces the results' `(batch, heads)` with `lead`."""
    out, lse = result
    out = out.view((*lead, *out.shape[2:]))
    return out, None if lse is None else lse.view((*lead, lse.shape[2]))


def pad_head_dims(problem: Problem, dim: int, value_dim: int) -> None:
    """Widens the inputs with zeros, which change no score and only add columns to the output."""
    problem.query = _widen(problem.query, dim)
    problem.key = _widen(problem.key, dim)
    problem.value = _widen(problem.value, value_dim)


def _widen(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.shape[3] == dim else pad(tensor, (0, dim - tensor.shape[3]))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    is_on = is_autocast_on(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def is_autocast_on(device: str) -> bool:
    # Asking about meta raises, and torch 2.10 cannot trace `is_autocast_available`.
    return device != "meta" and torch.is_autocast_enabled(device)


def _autocast(problem: Problem) -> None:
    device = problem.query.device.type
    if not is_autocast_on(device):
        return
    dtype = torch.get_autocast_dtype(device)
    problem.query = cast_if_eligible(problem.query, dtype)
    problem.key = cast_if_eligible(problem.key, dtype)
    problem.value = cast_if_eligible(problem.value, dtype)
    # Unlike PyTorch, never round a mask: the kernels take float32 beside any dtype.
    if isinstance(problem.mask, Tensor) and problem.mask.dtype != dtype:
        problem.mask = cast_if_eligible(problem.mask, torch.float32)


def cast_if_eligible(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def _fold(problem: Problem, lead: Shape) -> None:
    """Broadcasts to `lead` and merges the batch dimensions, copying only if there are several."""
    batch = lead[:-1] or (1,)
    problem.query = _merge_batch(problem.query, batch).expand(-1, lead[-1] if lead else 1, -1, -1)
    problem.key = _merge_batch(problem.key, batch)
    problem.value = _merge_batch(problem.value, batch)
    mask = problem.mask
    if mask is not None and len(batch) > 1:
        shared = math.prod(mask.shape[:-3]) == 1
        problem.mask = _merge_batch(mask, (1,) * len(batch) if shared else batch)


def _merge_batch(tensor: Tensor, batch: Shape) -> Tensor:
    return _as_4d(tensor).expand((*batch, -1, -1, -1)).flatten(0, -4)


def _as_4d(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]
