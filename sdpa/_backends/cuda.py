"""Our FlashAttention-2 kernels for NVIDIA GPUs, if this installation was built with them."""

import ctypes
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from sdpa._backends.cpu import CPU
from sdpa._backends.gpu.backend import GpuBackend, why_too_long
from sdpa._backends.triton import why_no_triton
from sdpa._compat.dual_level import may_have_tangents
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.options import DROPOUT, HINTS, SEQUENCES, WINDOW
from sdpa._core.problem import Problem
from sdpa._core.transforms import outgrows_backward
from sdpa._ops.pair import OperatorPair

_OLDEST = 80
_LONGEST = 2**30 - 1024  # kLongestSequence in csrc/cuda/kernels.h
_OPTIONS = (
    *("softcap", "alibi_slopes", "sinks", "wide_results", "return_lse"),
    *(*WINDOW, *DROPOUT, *SEQUENCES, *HINTS),
)


@dataclass(frozen=True)
class Contents:
    """What a build of the kernels holds."""

    dtypes: tuple[torch.dtype, ...]
    head_dims: tuple[int, ...]
    capabilities: tuple[int, ...]
    ptx: int | None = None  # From this capability on, the driver can compile them itself.

    def runs_on(self, capability: int) -> bool:
        if self.ptx is not None and self.ptx <= capability:
            return True
        # Machine code serves later devices of the same major version.
        return any(capability // 10 * 10 <= built <= capability for built in self.capabilities)


def load_library(path: Path) -> Contents | str:
    """Registers the kernels for CUDA tensors. Gives what they are, or else why there are none."""
    if not path.exists():
        return "was not built: install with nvcc on the path and SDPA_BUILD_CUDA=1"
    try:
        describe = ctypes.CDLL(str(path)).sdpa_cuda_contents
    except OSError as error:
        return f"could not be loaded: {error}"
    describe.restype = ctypes.c_char_p
    built = json.loads(describe())
    dtypes = tuple(getattr(torch, name) for name in built["dtypes"])
    return Contents(dtypes, tuple(built["head_dims"]), tuple(built["capabilities"]), built["ptx"])


class CudaBackend(GpuBackend):
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    equal_head_dims = True

    def __init__(self, name: str, operators: OperatorPair, contents: Contents | str) -> None:
        super().__init__(name, _OPTIONS, operators)
        self.contents = contents
        if isinstance(contents, Contents):
            self.dtypes, self.head_dims = contents.dtypes, contents.head_dims

    def why_not_on(self, gpu: GpuFacts, problem: Problem) -> str | None:
        if gpu.capability < _OLDEST:
            return f"needs an NVIDIA GPU of sm_80 or later, got {gpu.architecture}"
        if isinstance(self.contents, str):
            return self.contents
        if not self.contents.runs_on(gpu.capability):
            built = ", ".join([f"sm_{capability}" for capability in self.contents.capabilities])
            return f"was built for {built}, got {gpu.architecture}: see TORCH_CUDA_ARCH_LIST"
        return why_too_long(problem, _LONGEST)

    def why_leave(self, gpu: GpuFacts, problem: Problem) -> str | None:
        tables = (problem.block_table, problem.cache_index, problem.key_ends)
        has_cache = any(table is not None for table in tables)
        if has_cache and self.pads(problem) and not why_no_triton():
            return "would copy the whole cache to pad its head dim, which Triton reads in place"
        if may_have_tangents() and outgrows_backward(problem) and not why_no_triton():
            return "has no kernel for tangents, which Triton has"
        return GpuBackend.why_leave(self, gpu, problem)


# Its kernels join the CPU's operators.
CUDA = CudaBackend(
    "cuda", CPU.operators, load_library(Path(__file__).parents[1] / "_C_cuda.abi3.so")
)
