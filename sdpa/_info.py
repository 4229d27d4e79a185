"""`python -m sdpa info`: what a bug report needs to say about an installation."""

import importlib.metadata
import platform
from pathlib import Path

import numpy
import torch

import sdpa
from sdpa import _C
from sdpa._dispatch import PREFERENCE


def _version() -> str:
    try:
        return importlib.metadata.version("sdpa")
    except importlib.metadata.PackageNotFoundError:
        return "source tree"


def main() -> None:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "sdpa": f"{_version()} ({Path(sdpa.__file__).parent})",
        "torch": torch.__version__,
        "numpy": numpy.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu isa": _C.cpu_isa(),
        "available isas": ", ".join(_C.cpu_isas()),
        "threads": torch.get_num_threads(),
        "gpus": ", ".join(gpus) or "none",
        "backends": ", ".join(backend.name for backend in PREFERENCE),
    }
    for name, fact in facts.items():
        print(f"{name + ':':<16}{fact}")
