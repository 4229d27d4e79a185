"""What the GPU backends share: the device check, the cuDNN rule and the first-use self-check."""

import threading
import warnings
from abc import abstractmethod

import torch

from sdpa._backends.gpu import self_check
from sdpa._backends.gpu.devices import Gpus
from sdpa._backends.kernel import KernelBackend
from sdpa._backends.pytorch import is_causal_flag, needs_no_conversion
from sdpa._compat.compiler import run_while_tracing
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.problem import Problem
from sdpa._core.transforms import outgrows_backward
from sdpa._ops.pair import OperatorPair

# From Hopper on, published figures put cuDNN well ahead of FlashAttention-2.
_CUDNN_LEADS_FROM = 90


class GpuBackend(KernelBackend):
    """A subclass gives its `dtypes` and `why_not_on`."""

    dtypes: tuple[torch.dtype, ...]

    def __init__(self, name: str, options: tuple[str, ...], operators: OperatorPair) -> None:
        super().__init__(name, options, operators)
        self.gpus = Gpus()
        # By device, what the self-check found. None is a pass.
        self.faults: dict[torch.device, str | None] = {}
        self._checking = threading.Lock()
        self._facts = run_while_tracing(lambda device: self.gpus.facts(device))
        self._distrust = run_while_tracing(lambda *where: self._check_once(*where))

    @abstractmethod
    def why_not_on(self, gpu: GpuFacts, problem: Problem) -> str | None:
        """Why these kernels cannot run `problem` on `gpu`. `torch.compile` traces this."""

    def wrong_device(self, problem: Problem) -> str | None:
        device = problem.query.device
        if device.type != self.gpus.device_type:
            return f"takes GPU tensors, got {device.type}"
        return "finds no GPU" if self._facts(device) is None else None

    def limit(self, problem: Problem, is_forced: bool) -> str | None:
        device = problem.query.device
        gpu = self._facts(device)
        assert gpu is not None
        reason = self._why_not_able(gpu, problem)
        if reason is None and not is_forced:
            reason = self.why_leave(gpu, problem)
        return reason or self._distrust(device, problem.query.dtype)

    def why_leave(self, gpu: GpuFacts, problem: Problem) -> str | None:
        """Why a call that these kernels can run is better served elsewhere."""
        if (
            gpu.capability < _CUDNN_LEADS_FROM
            or problem.deterministic
            or outgrows_backward(problem)
        ):
            return None
        # With a mask, cuDNN has given wrong results and NaN gradients: see docs/gpu.md.
        may_leave = problem.mask is None and needs_no_conversion(problem)
        if may_leave and self.gpus.picks_cudnn(gpu, problem, is_causal_flag(problem)):
            return f"leaves this call to PyTorch's cuDNN kernel on {gpu.architecture}"
        return None

    def _why_not_able(self, gpu: GpuFacts, problem: Problem) -> str | None:
        if problem.query.dtype not in self.dtypes:
            allowed = ", ".join([str(dtype) for dtype in self.dtypes])
            return f"takes {allowed}, got {problem.query.dtype}"
        return KernelBackend.limit(self, problem, True) or self.why_not_on(gpu, problem)

    def _check_once(self, device: torch.device, dtype: torch.dtype) -> str | None:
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
        fault = self.faults[device] = self_check.find_fault(
            self, lambda probe: self._why_not_able(gpu, probe) is None, device, dtype
        )
        if fault is not None:
            warnings.warn(
                f"sdpa's {self.name} backend failed its self-check on {device} ({gpu.name}), so "
                f"other backends serve that device: {fault}. Please report this with the output "
                "of `python -m sdpa info`.",
                RuntimeWarning,
                stacklevel=2,
            )


def why_too_long(problem: Problem, longest: int) -> str | None:
    """Why kernels that count up to `longest` rows or key slots cannot run `problem`."""
    if torch.compiler.is_compiling():
        return None  # Comparing a symbolic length would add a guard, which export refuses.
    pages = 1 if problem.block_table is None else problem.block_table.shape[1]
    length = max(problem.query.shape[2], problem.key.shape[2] * pages)
    return f"takes lengths up to {longest}, got {length}" if length > longest else None
