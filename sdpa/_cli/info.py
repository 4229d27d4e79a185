"""`python -m sdpa info`: what a bug report needs to say about an installation."""

import importlib
import platform
from pathlib import Path

import numpy
import torch

from sdpa import _C
from sdpa._backends.cuda import CUDA
from sdpa._backends.gpu.devices import Gpus
from sdpa._backends.triton import TRITON, why_no_triton
from sdpa._core.problem import Problem
from sdpa._core.version import VERSION
from sdpa._dispatch.ranking import PREFERENCE


def _cuda_kernels() -> str:
    built = CUDA.contents
    if isinstance(built, str):
        return built
    dtypes = [str(dtype).removeprefix("torch.") for dtype in built.dtypes]
    architectures = [f"sm_{capability}" for capability in built.capabilities]
    parts = (architectures, dtypes, [f"dim {dim}" for dim in built.head_dims])
    return "; ".join(", ".join(part) for part in parts)


def _gpu(index: int) -> str:
    """Its name and each GPU backend's word on it. Asking runs their self-checks."""
    device = torch.device("cuda", index)
    query = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device=device)
    problem = Problem(query, query, query, 1.0, return_lse=True)
    gpu = Gpus().facts(device)
    assert gpu is not None
    verdicts = [f"{b.name} {b.why_not(problem) or 'passes its self-check'}" for b in (CUDA, TRITON)]
    return "; ".join([f"{gpu.name} ({gpu.architecture})", *verdicts])


def main() -> None:
    gpus = [_gpu(index) for index in range(torch.cuda.device_count())]
    facts = {
        "sdpa": f"{VERSION} ({Path(__file__).parents[1]})",
        "torch": torch.__version__,
        "numpy": numpy.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu isa": _C.cpu_isa(),
        "available isas": ", ".join(_C.cpu_isas()),
        "threads": torch.get_num_threads(),
        "cuda kernels": _cuda_kernels(),
        "triton": why_no_triton() or importlib.import_module("triton").__version__,
        "gpus": f"\n{'':<16}".join(gpus) or "none",
        "backends": ", ".join(backend.name for backend in PREFERENCE),
    }
    for name, fact in facts.items():
        print(f"{name + ':':<16}{fact}")
