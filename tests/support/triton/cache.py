"""Sends the cache's operators to their Triton kernels, though their tensors lie on the CPU."""

from contextlib import contextmanager

from bench.stub_driver import cache_operators_in_triton
from sdpa._backends.triton_cache import TRITON_CACHE
from tests.support.imagined_gpu import A100, imagined_gpu


@contextmanager
def cache_in_triton(gpu=A100, **state):
    """Use it inside `interpreted` or `compiled_for`."""
    with cache_operators_in_triton(), imagined_gpu(TRITON_CACHE, gpu, **state):
        yield TRITON_CACHE
