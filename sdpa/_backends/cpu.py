"""Our C++ kernels for the CPU."""

import os
import warnings

import torch

from sdpa import _C
from sdpa._backends.kernel import KernelBackend
from sdpa._backends.pytorch import fuses_on_cpu
from sdpa._compat.operators import has_float16_tiles
from sdpa._core.options import DROPOUT, HINTS, SCALES, SEQUENCES, WINDOW
from sdpa._core.problem import Problem
from sdpa._core.transforms import outgrows_backward
from sdpa._ops.pair import OperatorPair, OtherDerivatives
from sdpa._ops.registration import register_flex_operators, register_kernel_operators

_OPTIONS = (
    *("mask", "softcap", "alibi_slopes", "sinks", "wide_results", "return_lse"),
    *("score_mod", "block_mask"),
    *(*WINDOW, *DROPOUT, *SEQUENCES, *SCALES, *HINTS),
)


class CpuBackend(KernelBackend):
    # The dtypes in which calls that PyTorch fuses stay with it, unless this backend is forced.
    left_to_torch: tuple[torch.dtype, ...] = ()

    def __init__(self, name: str, operators: OperatorPair) -> None:
        super().__init__(name, _OPTIONS, operators)

    def wrong_device(self, problem: Problem) -> str | None:
        query = problem.query
        return None if query.is_cpu else f"takes CPU tensors, got {query.device.type}"

    def limit(self, problem: Problem, is_forced: bool) -> str | None:
        reason, dtype = KernelBackend.limit(self, problem, is_forced), problem.query.dtype
        may_leave = reason is None and dtype in self.left_to_torch and not is_forced
        if may_leave and fuses_on_cpu(problem) and not outgrows_backward(problem):
            return f"leaves this call to PyTorch's AMX kernel for {dtype}"
        return reason


def dtypes_left_to_torch() -> tuple[torch.dtype, ...]:
    """Those that PyTorch multiplies with AMX, and our kernels with vectors."""
    if os.environ.get("SDPA_CPU_ISA") or "amx" not in _C.cpu_isas():
        return ()
    return (torch.float16,) if has_float16_tiles() else ()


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
CPU = CpuBackend("cpu", register_kernel_operators("sdpa", "attention", *OtherDerivatives._fields))
CPU.operators.others_need_cpu = True
CPU.flex_operators = register_flex_operators("sdpa", "flex")
CPU.left_to_torch = dtypes_left_to_torch()
