"""Makes every kernel take one of the tiles that the autotuner may choose."""

from contextlib import contextmanager
from unittest import mock

from tests.support.imagined_gpu import H100
from tests.support.triton.optional import interpreted

MOST_CANDIDATES = 5


@contextmanager
def candidate(index):
    """Yields {kernel name: what it last took}. One with fewer candidates takes its last."""
    from sdpa._kernels import tuning

    taken = {}

    def take(kernel, problem, gpu, call, fixed, run):
        candidates = tuning.candidates_for(kernel, problem, gpu, call, fixed)
        assert len(candidates) <= MOST_CANDIDATES
        taken[kernel.__name__] = candidates[min(index, len(candidates) - 1)]
        return taken[kernel.__name__]

    with mock.patch.multiple(tuning, IS_ON=True, fastest=take):
        yield taken


@contextmanager
def interpreted_candidate(index):
    with interpreted(H100), candidate(index):
        yield
