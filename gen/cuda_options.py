"""What the environment and the machine ask of the CUDA build. docs/cuda.md lists the variables."""

import ctypes
import importlib.util
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gen.variants.cuda import CUDA_DTYPES, HEAD_DIMS, Selection

Choice = TypeVar("Choice")

_OLDEST = 80  # Below this the kernels' bodies are left out.
_DEFAULT_ARCHITECTURES = "8.0 9.0+PTX"
_NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # Of the driver's CUdevice_attribute.


@dataclass(frozen=True)
class Architectures:
    capabilities: tuple[int, ...]  # Rising; 86 is sm_86.
    keeps_ptx: bool = False  # From which the driver can compile for later devices.

    @classmethod
    def parse(cls, text: str) -> "Architectures":
        """Reads the syntax of TORCH_CUDA_ARCH_LIST."""
        words = [part for w in _words(text) for part in _NAMED_ARCHITECTURES.get(w, w).split()]
        matches = [re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word) for word in words]
        found = [match for match in matches if match]
        if not found or len(found) < len(words):
            raise RuntimeError(
                f"TORCH_CUDA_ARCH_LIST must list capabilities such as '8.0 9.0+PTX', got {text!r}"
            )
        capabilities = sorted({int(match[1] + match[2]) for match in found})
        return cls(tuple(capabilities), any(match[3] for match in found))

    @property
    def ptx(self) -> int | None:
        """The one capability that PTX is made for. Only ptxas, which is quick, runs for each."""
        return min((each for each in self.capabilities if each >= _OLDEST), default=None)

    def flags(self) -> list[str]:
        flags = [
            f"-gencode=arch=compute_{each if each < _OLDEST else self.ptx},code=sm_{each}"
            for each in self.capabilities
        ]
        if self.keeps_ptx and self.ptx:
            flags.append(f"-gencode=arch=compute_{self.ptx},code=compute_{self.ptx}")
        return flags


def cuda_request() -> bool | None:
    """SDPA_BUILD_CUDA. None leaves it to whether a GPU is visible."""
    text = os.environ.get("SDPA_BUILD_CUDA", "")
    if text not in ("", "0", "1"):
        raise RuntimeError(f"SDPA_BUILD_CUDA must be 0, 1 or unset, got {text!r}")
    return text == "1" if text else None


def chosen_architectures() -> Architectures:
    if text := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return Architectures.parse(text)
    # Older cards run no kernel, and a recent nvcc refuses to compile for them.
    if visible := tuple(each for each in visible_capabilities() if each >= 80):
        return Architectures(visible, keeps_ptx=True)
    return Architectures.parse(_DEFAULT_ARCHITECTURES)


def chosen_variants() -> Selection:
    return Selection(
        _subset("SDPA_CUDA_DTYPES", {dtype.name: dtype for dtype in CUDA_DTYPES}),
        _subset("SDPA_CUDA_HEAD_DIMS", {str(dim): dim for dim in HEAD_DIMS}),
    )


def wants_cuda() -> bool:
    request = cuda_request()
    return any(each >= _OLDEST for each in visible_capabilities()) if request is None else request


def visible_capabilities() -> tuple[int, ...]:
    """Asked of the driver, since the torch beside a build may be one for the CPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    answer = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(answer)):
        return ()

    def attribute(which: int, device: int) -> int:
        return (
            0 if driver.cuDeviceGetAttribute(ctypes.byref(answer), which, device) else answer.value
        )

    found = {
        10 * attribute(_CAPABILITY_MAJOR, device) + attribute(_CAPABILITY_MINOR, device)
        for device in range(answer.value)
    }
    return tuple(sorted(found - {0}))


def find_nvcc() -> str | None:
    """In CUDA_HOME if that is set, and otherwise on the path or in the usual place."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def find_cutlass() -> Path | None:
    """The folder that holds cute/: under CUTLASS_DIR, or else in the nvidia-cutlass package."""
    if given := os.environ.get("CUTLASS_DIR"):
        if found := _holding_cute([Path(given), Path(given, "include")]):
            return found
        raise RuntimeError(f"CUTLASS_DIR must hold cute/ or include/cute/, got {given!r}")
    spec = importlib.util.find_spec("cutlass_library")
    packages = spec.submodule_search_locations or [] if spec else []
    return _holding_cute([Path(package, "source", "include") for package in packages])


def _holding_cute(folders: Sequence[Path]) -> Path | None:
    return next((f.resolve() for f in folders if (f / "cute" / "layout.hpp").exists()), None)


def _subset(variable: str, choices: dict[str, Choice]) -> tuple[Choice, ...]:
    text = os.environ.get(variable, "")
    words = _words(text) or list(choices)
    if not set(words) <= set(choices):
        raise RuntimeError(f"{variable} must list some of {', '.join(choices)}, got {text!r}")
    return tuple(choice for name, choice in choices.items() if name in words)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text)
