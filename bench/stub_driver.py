"""Runs the Triton backend on CPU tensors all the way down to a stub of NVIDIA's driver.

Triton's compiler and its launcher are the real ones, but no kernel runs. A process cannot unload a
driver, so use this in one of its own.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import sdpa
from sdpa._backends.gpu.devices import Gpus
from sdpa._backends.triton import TRITON
from sdpa._backends.triton_cache import TRITON_CACHE
from sdpa._core.gpu_facts import GpuFacts

GPU = GpuFacts("stub H100", "sm_90", 90, 227 * 1024, 132)
_NAME = "libcuda.so.1"


class Launch(NamedTuple):
    kernel: str
    programs: int
    threads: int
    shared_memory: int
    parameters: Any  # The address of each. They last only as long as the launch.


class _StubGpus(Gpus):
    device_type = "cpu"

    def facts(self, device: torch.device) -> GpuFacts:
        return GPU

    def is_capturing(self) -> bool:
        return False


@contextmanager
def stub_driver() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        ctypes.c_int.in_dll(_load_stub(folder), "stub_shared_memory").value = GPU.shared_memory
        triton.knobs.nvidia.libcuda_path = folder
        driver = nvidia.CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: divmod(GPU.capability, 10)
        triton.runtime.driver.set_active(driver)
        trusted: dict[str, Any] = {"gpus": _StubGpus(), "faults": {torch.device("cpu"): None}}
        with (
            mock.patch.multiple(TRITON, **trusted),
            mock.patch.multiple(TRITON_CACHE, **trusted),
            cache_operators_in_triton(),
            sdpa.backend("triton"),
        ):
            yield


@contextmanager
def cache_operators_in_triton() -> Iterator[None]:
    """Though their tensors lie on the CPU."""
    with torch.library._scoped_library("sdpa", "FRAGMENT") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            TRITON_CACHE.register(library, "CPU", allow_override=True)
        yield


@contextmanager
def watching(see: Callable[[Launch], object]) -> Iterator[None]:
    """Shows `see` each launch that reaches the driver."""

    def on_launch(name: bytes, config: Any, parameters: Any) -> None:
        programs, _, _, threads, _, _, shared_memory = config[:7]  # How a CUlaunchConfig starts.
        see(Launch(name.decode(), programs, threads, shared_memory, parameters))

    arguments = ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
    callback = ctypes.CFUNCTYPE(None, *arguments)(on_launch)
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(_NAME), "stub_on_launch")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None


def _load_stub(folder: str) -> ctypes.CDLL:
    source, built = Path(__file__).with_name("stub_libcuda.cpp"), f"{folder}/{_NAME}"
    command = shlex.split(f"{os.environ.get('CXX', 'c++')} -O1 -shared -fPIC -Wl,-soname,{_NAME}")
    subprocess.run([*command, "-I", nvidia.include_dirs[0], source, "-o", built], check=True)
    stub = ctypes.CDLL(built)
    if not hasattr(ctypes.CDLL(_NAME), "stub_on_launch"):
        raise RuntimeError(f"this process has already loaded the real {_NAME}")
    return stub
