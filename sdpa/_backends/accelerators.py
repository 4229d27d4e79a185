"""Ranks the GPU backends: after the CPU's, so that a CPU call never asks them anything."""

from sdpa._backends.cuda import CUDA
from sdpa._backends.gpu.backend import GpuBackend
from sdpa._backends.triton import TRITON
from sdpa._dispatch.plan import add_backend

GPU_BACKENDS: tuple[GpuBackend, ...] = (CUDA, TRITON)

for _backend in GPU_BACKENDS:
    add_backend(_backend)
