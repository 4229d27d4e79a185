"""GPU kernels are trusted on a device only once they have passed a self-check on it."""

import threading
import warnings
from abc import ABC, abstractmethod
from concurrent.futures import Future

import torch

from sdpa._backends.gpu.devices import Gpus
from sdpa._core.gpu_facts import GpuFacts


class CheckedOnFirstUse(ABC):
    def __init__(self, title: str) -> None:
        self.title = title
        self.gpus = Gpus()
        # By device, what the self-check found. None is a pass.
        self.faults: dict[torch.device, str | None] = {}
        self._checking = threading.Lock()

    @abstractmethod
    def find_fault(self, gpu: GpuFacts, device: torch.device, dtype: torch.dtype) -> str | None:
        """The self-check: what the kernels get wrong on `device`, or None."""

    def distrust(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why the kernels may not run on `device`. The first call there runs the self-check."""
        if device not in self.faults:
            if self.gpus.is_capturing():
                return "has not run its self-check: call it once before capturing a CUDA graph"
            with self._checking:
                if device not in self.faults:
                    self._check(device, dtype)
        fault = self.faults[device]
        return None if fault is None else f"failed its self-check: {fault}"

    def _check(self, device: torch.device, dtype: torch.dtype) -> None:
        gpu = self.gpus.facts(device)
        assert gpu is not None
        verdict: Future[str | None] = Future()

        def check() -> None:
            try:
                verdict.set_result(self.find_fault(gpu, device, dtype))
            except torch.OutOfMemoryError as error:  # It says nothing about the kernels.
                verdict.set_exception(error)
            except BaseException as error:
                verdict.set_result(f"{type(error).__name__}: {error}")

        # A new thread has none of the caller's modes: autocast, no_grad, fake tensors, vmap, hooks.
        # An executor would not do, for it refuses work once the main thread has ended.
        threading.Thread(target=check, name="sdpa-self-check").start()
        fault = self.faults[device] = verdict.result()
        if fault is not None:
            warnings.warn(
                f"sdpa's {self.title} failed its self-check on {device} ({gpu.name}), so other "
                f"code serves that device: {fault}. Please report this with the output of "
                "`python -m sdpa info`.",
                RuntimeWarning,
                stacklevel=2,
            )
