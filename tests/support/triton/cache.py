"""Sends the cache's operators to their Triton kernels, though their tensors lie on the CPU."""

import warnings
from contextlib import contextmanager

import torch

from sdpa._backends.triton_cache import TRITON_CACHE
from tests.support.imagined_gpu import A100, imagined_gpu


@contextmanager
def cache_in_triton(gpu=A100, **state):
    """Use it inside `interpreted` or `compiled_for`."""
    with torch.library._scoped_library("sdpa", "FRAGMENT") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            TRITON_CACHE.register(library, "CPU", allow_override=True)
        with imagined_gpu(TRITON_CACHE, gpu, **state):
            yield TRITON_CACHE
