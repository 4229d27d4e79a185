"""Our C++ kernels for the CPU."""

import os
import warnings

import torch

from sdpa import _C
from sdpa._backends.base import KernelBackend
from sdpa._ops import register_op_pair
from sdpa._problem import Problem


class CpuBackend(KernelBackend):
    def why_not(self, problem: Problem) -> str | None:
        if not problem.query.is_cpu:
            return f"takes CPU tensors, got {problem.query.device.type}"
        return KernelBackend.why_not(self, problem)


def select_isa() -> None:
    """Applies SDPA_CPU_ISA. Without it, warns if this CPU has no fast path."""
    requested, available = os.environ.get("SDPA_CPU_ISA"), _C.cpu_isas()
    if requested and requested not in available:
        raise RuntimeError(
            f"SDPA_CPU_ISA must be one of {', '.join(available)} on this CPU, got {requested!r}"
        )
    if requested:
        _C.select_cpu_isa(requested)
    elif available == ["portable"]:
        warnings.warn(
            "This CPU has neither AVX2 nor AVX-512, so sdpa runs its portable kernels, which may "
            "be slower than PyTorch's. Set SDPA_CPU_ISA=portable to silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )


select_isa()
register_op_pair(
    torch.ops.sdpa.attention_forward.default, torch.ops.sdpa.attention_backward.default
)
CPU = CpuBackend("cpu", torch.ops.sdpa.attention_forward.default)
