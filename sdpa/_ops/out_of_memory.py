"""The stable ABI turns every error of a C++ operator into a plain `RuntimeError`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sdpa._core.problem import Problem

T = TypeVar("T")


def with_memory_errors(problem: Problem, operator: Callable[..., T], *arguments: Any) -> T:
    """Calls `operator`, and gives a lack of GPU memory back the type that callers catch."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if str(error).startswith("sdpa: CUDA out of memory."):
            _raise_earlier_fault(problem.query)
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def _raise_earlier_fault(tensor: torch.Tensor) -> None:
    """After a fault on the device allocations fail too, and a smaller batch would not help."""
    if tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(tensor.device)
