"""A few small problems that a GPU backend must get right before it is trusted on a device."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sdpa._backends.base import Backend
from sdpa._backends.reference import REFERENCE
from sdpa._core.problem import Problem

# Of the largest expected magnitude. A faulty kernel is off by far more than rounding.
_TOLERANCE = 0.05
# (rows, keys, whether to differentiate). All lie off every tile grid.
_PROBES = {"prefill": (150, 203, True), "decode": (1, 555, False)}
# A partial build may lack some, so each probe takes the first that is served.
_HEAD_DIMS = (64, 128, 32, 96, 192, 256)
_RESULTS = ("output", "LSE", "query gradient", "key gradient", "value gradient")


def first_mismatch(
    backend: Backend, serves: Callable[[Problem], bool], device: torch.device, dtype: torch.dtype
) -> str | None:
    """What `backend` gets wrong on `device`, or None."""
    for probe, sizes in _PROBES.items():
        candidates = (_draw(*sizes, dim, device, dtype) for dim in _HEAD_DIMS)
        problem = next(filter(serves, candidates), None)
        if problem is None:
            continue
        wanted = _results(REFERENCE, _exact_copy(problem))
        for name, got, want in zip(_RESULTS, _results(backend, problem), wanted, strict=False):
            if fault := mismatch(f"{probe} {name}", got, want):
                return fault
    return None


def mismatch(name: str, got: Tensor, want: Tensor) -> str | None:
    error = float((got.cpu() - want.cpu()).abs().max() / want.abs().max().cpu())
    return None if error <= _TOLERANCE else f"its {name} has a relative error of {error:.2g}"


def _draw(
    rows: int, keys: int, needs_grad: bool, dim: int, device: torch.device, dtype: torch.dtype
) -> Problem:
    generator = torch.Generator().manual_seed(0)  # The caller's random numbers stay as they were.
    query, key, value = (
        torch.randn(1, heads, length, dim, generator=generator, device="cpu", dtype=torch.float32)
        .to(device, dtype)
        .requires_grad_(needs_grad)
        for heads, length in ((2, rows), (1, keys), (1, keys))
    )
    return Problem(query, key, value, dim**-0.5, window_right=0, bottom_right=True, return_lse=True)


def _exact_copy(problem: Problem) -> Problem:
    query, key, value = (
        tensor.detach().to("cpu", torch.float64).requires_grad_(tensor.requires_grad)
        for tensor in (problem.query, problem.key, problem.value)
    )
    return replace(problem, query=query, key=key, value=value)


def _results(backend: Backend, problem: Problem) -> list[Tensor]:
    inputs = (problem.query, problem.key, problem.value)
    out, lse = backend.run(problem)
    assert lse is not None
    results = [out.detach(), lse.detach()]
    if out.requires_grad:
        # Autograd's own thread for the device may be the one that is waiting for this check.
        with torch.autograd.set_multithreading_enabled(False):
            results += torch.autograd.grad(out, inputs, inputs[0].detach().flip(2))
    return results
