"""Compiles what a call would launch, for a GPU that is not there.

Only the driver is imagined: the launch code, Triton's specialisation of the arguments and its whole
compiler, down to machine code, are the real ones.
"""

from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from sdpa._backends.triton import TRITON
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
    kernels, real_run = defaultdict(list), jit.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        kernels[kernel.__name__].append(real_run(kernel, *arguments, warmup=True, **options))

    with (
        imagined_gpu(TRITON, gpu),
        mock.patch.object(jit, "driver", SimpleNamespace(active=_driver_for(gpu))),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels
