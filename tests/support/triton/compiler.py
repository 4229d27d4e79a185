"""Compiles what a call would launch, for a GPU that is not there.

Only the driver is imagined: the launch code, Triton's specialisation of the arguments and its whole
compiler, down to machine code, are the real ones.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import jit

from sdpa._backends.triton import TRITON
from sdpa._kernels import repeats, variants
from tests.support.imagined_gpu import imagined_gpu


def _driver_for(gpu):
    if gpu.capability:
        target = GPUTarget("cuda", gpu.capability, 32)
    else:
        target = GPUTarget("hip", gpu.architecture, 64)
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu.architecture,  # Triton keeps compiled kernels by device.
        get_current_stream=lambda device: 0,
    )


@contextmanager
def compiled_for(gpu):
    """Yields {kernel name: [compiled kernels]}, which calls in the block fill. Nothing runs."""
    kernels = defaultdict(list)
    driver = SimpleNamespace(active=_driver_for(gpu))

    def record(compiled, grid):
        kernels[compiled.name].append(compiled)
        return lambda *arguments: None

    with (
        imagined_gpu(TRITON, gpu),
        mock.patch.object(jit, "driver", driver),
        mock.patch.object(variants, "driver", driver),
        mock.patch.object(repeats, "remember"),
        mock.patch.object(CompiledKernel, "__getitem__", record),
    ):
        yield kernels


@contextmanager
def counted_for(gpu):
    """Yields {kernel name: Triton's keys of the variants that it would compile}, in no time."""
    keys = defaultdict(set)

    def count(kernel, key, *_):
        keys[kernel.__name__].add(key)
        return mock.MagicMock()

    with (
        compiled_for(gpu._replace(architecture="nothing compiled")),
        mock.patch.dict(variants._variants),
        mock.patch.object(jit.JITFunction, "_do_compile", count),
    ):
        yield keys


def stack_bytes(kernel):
    """For each thread: what did not fit its registers."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
