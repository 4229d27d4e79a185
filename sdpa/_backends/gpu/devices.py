"""All that dispatch asks about a GPU. Tests put an imagined one behind the same interface."""

import os
from functools import cache
from typing import Any

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from sdpa._compat.compiler import run_while_tracing
from sdpa._compat.operators import chosen_kernel
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.problem import Problem


class Gpus:
    """This machine's GPUs, as PyTorch reports them."""

    device_type = "cuda"

    def facts(self, device: torch.device) -> GpuFacts | None:
        """None if there is no such GPU, as when tracing with fake tensors."""
        return _read_facts(device.index) if torch.cuda.is_available() else None

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def picks_cudnn(self, gpu: GpuFacts, problem: Problem, is_causal: bool) -> bool:
        """Whether PyTorch's own attention would send this call, which has no mask, to cuDNN."""
        query, key, value = problem.query, problem.key, problem.value
        if torch.compiler.is_compiling() or type(query) is not torch.Tensor:
            # PyTorch cannot be asked about these, so go by what its cuDNN kernels always take.
            dim = query.shape[3]
            if dim != value.shape[3] or dim % 8 != 0 or dim > 128:
                return False
            return query.element_size() == 2 and _ranks_cudnn_first(gpu.architecture)
        call = (query, key, value, None, problem.dropout_p, is_causal)
        grouped = key.shape[1] != query.shape[1]
        # Asked alone, the second question raises if the user has switched every kernel off.
        if not cuda.can_use_cudnn_attention(cuda.SDPAParams(*call, grouped)):
            return False
        choice = chosen_kernel(*call, scale=problem.scale, enable_gqa=grouped)
        return choice == SDPBackend.CUDNN_ATTENTION.value


@run_while_tracing
def _ranks_cudnn_first(architecture: str) -> bool:
    """PyTorch's default, which its `check_prefer_cudnn_attention` sets."""
    is_demoted = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    if is_demoted or architecture not in ("sm_90", "sm_100", "sm_103"):
        return False
    return cuda.cudnn_sdp_enabled() and (torch.backends.cudnn.version() or 0) > 9_15_00


@cache
def _read_facts(index: int) -> GpuFacts:
    gpu: Any = torch.cuda.get_device_properties(index)  # Its fields depend on the build.
    if torch.version.hip:
        architecture, capability = gpu.gcnArchName.split(":")[0], 0
        shared_memory = getattr(gpu, "shared_memory_per_block", 64 * 1024)
    else:
        capability = 10 * gpu.major + gpu.minor
        architecture, shared_memory = f"sm_{capability}", gpu.shared_memory_per_block_optin
    return GpuFacts(gpu.name, architecture, capability, shared_memory, gpu.multi_processor_count)
