"""What the GPU backends share: the device check, the cuDNN rule and the first-use self-check."""

from abc import abstractmethod

import torch

from sdpa._backends.gpu import self_check
from sdpa._backends.gpu.first_use import CheckedOnFirstUse
from sdpa._backends.kernel import KernelBackend
from sdpa._backends.pytorch import is_causal_flag, needs_no_conversion
from sdpa._compat.compiler import run_while_tracing
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.problem import Problem
from sdpa._core.symbolic import always
from sdpa._core.transforms import outgrows_backward
from sdpa._ops.pair import OperatorPair

# From Hopper on, published figures put cuDNN well ahead of FlashAttention-2.
_CUDNN_LEADS_FROM = 90


class GpuBackend(KernelBackend, CheckedOnFirstUse):
    """A subclass gives its `dtypes` and `why_not_on`."""

    dtypes: tuple[torch.dtype, ...]

    def __init__(self, name: str, options: tuple[str, ...], operators: OperatorPair) -> None:
        KernelBackend.__init__(self, name, options, operators)
        CheckedOnFirstUse.__init__(self, f"{name} backend")
        self._facts = run_while_tracing(lambda device: self.gpus.facts(device))
        self._distrust = run_while_tracing(lambda *where: self.distrust(*where))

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
        # cuDNN builds a plan for each new shape, and every decode step has one. With one row, or
        # with a mask, it has also given wrong results: see docs/gpu.md.
        if problem.is_from_flash_attn or always(problem.query.shape[2] == 1):
            return None
        may_leave = problem.mask is None and needs_no_conversion(problem)
        if may_leave and self.gpus.picks_cudnn(gpu, problem, is_causal_flag(problem)):
            return f"leaves this call to PyTorch's cuDNN kernel on {gpu.architecture}"
        return None

    def _why_not_able(self, gpu: GpuFacts, problem: Problem) -> str | None:
        if problem.query.dtype not in self.dtypes:
            allowed = ", ".join([str(dtype) for dtype in self.dtypes])
            return f"takes {allowed}, got {problem.query.dtype}"
        return KernelBackend.limit(self, problem, True) or self.why_not_on(gpu, problem)

    def find_fault(self, gpu: GpuFacts, device: torch.device, dtype: torch.dtype) -> str | None:
        return self_check.first_mismatch(
            self, lambda probe: self._why_not_able(gpu, probe) is None, device, dtype
        )


def why_too_long(problem: Problem, longest: int) -> str | None:
    """Why kernels that count up to `longest` rows or key slots cannot run `problem`."""
    if torch.compiler.is_compiling():
        return None  # Comparing a symbolic length would add a guard, which export refuses.
    pages = 1 if problem.block_table is None else problem.block_table.shape[1]
    length = max(problem.query.shape[2], problem.key.shape[2] * pages)
    return f"takes lengths up to {longest}, got {length}" if length > longest else None
