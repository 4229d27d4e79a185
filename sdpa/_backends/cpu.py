"""Our C++ kernels for the CPU."""

import os
import warnings

import torch

from sdpa import _C
from sdpa._backends.base import KernelBackend
from sdpa._backends.pytorch import fuses_on_cpu
from sdpa._core.problem import Problem
from sdpa._dispatch.forcing import forced_name
from sdpa._ops.pair import register_op_pair


class CpuBackend(KernelBackend):
    # The dtypes in which calls that PyTorch fuses stay with it, unless this backend is forced.
    left_to_torch: tuple[torch.dtype, ...] = ()

    def why_not(self, problem: Problem) -> str | None:
        query = problem.query
        if not query.is_cpu:
            return f"takes CPU tensors, got {query.device.type}"
        reason = KernelBackend.why_not(self, problem)
        may_leave = reason is None and query.dtype in self.left_to_torch
        if may_leave and forced_name() != self.name and fuses_on_cpu(problem):
            return f"leaves this call to PyTorch's AMX kernel for {query.dtype}"
        return reason


def dtypes_left_to_torch() -> tuple[torch.dtype, ...]:
    """Those that PyTorch multiplies with AMX, where our kernels have not been measured."""
    if os.environ.get("SDPA_CPU_ISA") or "amx" not in _C.cpu_isas():
        return ()
    has_float16_tiles = torch.cpu._is_amx_fp16_supported()
    return (torch.bfloat16, torch.float16) if has_float16_tiles else (torch.bfloat16,)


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
            "This CPU has neither AVX2 nor NEON, so sdpa runs its portable kernels, which may "
            "be slower than PyTorch's. Set SDPA_CPU_ISA=portable to silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )


select_isa()
register_op_pair(
    torch.ops.sdpa.attention_forward.default, torch.ops.sdpa.attention_backward.default
)
CPU = CpuBackend("cpu", torch.ops.sdpa.attention_forward.default)
CPU.left_to_torch = dtypes_left_to_torch()
