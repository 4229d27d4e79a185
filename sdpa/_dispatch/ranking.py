"""The backends, and their order."""

from sdpa._backends import triton_cache  # noqa: F401  (registers its kernels)
from sdpa._backends.base import Backend
from sdpa._backends.cpu import CPU
from sdpa._backends.cuda import CUDA
from sdpa._backends.pytorch import TORCH
from sdpa._backends.reference import REFERENCE
from sdpa._backends.triton import TRITON

# Unless one is forced, the first of these that can serve a problem does. The CPU's comes first, so
# that a CPU call asks the GPU backends nothing.
PREFERENCE: list[Backend] = [CPU, CUDA, TRITON, TORCH, REFERENCE]
# What `sdpa.backend` can force.
BACKENDS: dict[str, Backend] = {each.name: each for each in PREFERENCE}
