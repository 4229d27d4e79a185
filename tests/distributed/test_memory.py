"""Memory falls with the number of ranks, and does not grow with the number of steps."""

import ctypes
import gc
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from sdpa import distributed
from sdpa.distributed import TensorParallelAttention, ring_attention, shard
from tests.support.compare import leaf, randn
from tests.support.distributed.checks import FORMS, on_ranks
from tests.support.inputs import qkv


def peak_tensor_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@on_ranks(5)
@pytest.mark.parametrize("causal", [False, True])
def test_a_ranks_peak_depends_only_on_its_shard(ranks, causal):
    """So at a given length it falls as 1 / ranks. Four are the fewest to fill every buffer."""
    inputs, four = [leaf(tensor) for tensor in qkv(256, 256, 64)], dist.new_group([0, 1, 2, 3])

    def peak(group, causal):
        def step():
            torch.autograd.grad(ring_attention(*inputs, causal=causal, group=group).sum(), inputs)

        return peak_tensor_bytes(step)

    with_five = peak(None, causal)
    assert with_five < 16 * inputs[0].nbytes
    if dist.get_rank() < 4:
        assert with_five <= 1.05 * peak(four, causal=False)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("ranks", "form", "compiled"),
    [
        (2, FORMS[0], False),
        (2, FORMS[0], True),
        pytest.param(3, FORMS[1], False, marks=pytest.mark.slow),
        pytest.param(4, FORMS[2], False, marks=pytest.mark.slow),
        pytest.param(4, FORMS[0], False, marks=pytest.mark.slow),
    ],
)
def test_no_growth_over_200_steps(ranks, form, compiled):
    layer = TensorParallelAttention(64, ranks, head_dim=32, sequence_parallel=True)
    attend, x = getattr(distributed, form), leaf(randn(16, 16 * ranks, 64))

    def forward(x):
        heads = layer(shard(x, 1), causal=True)[:, None]
        return attend(heads.expand(-1, ranks, -1, -1), heads, heads, window=(12, 0))

    def run(steps):
        for _ in range(steps):
            function(x).sum().backward()
        return resident_bytes()

    function = torch.compile(forward, fullgraph=True) if compiled else forward
    before = run(10)
    one_buffer_a_step = 200 * x.nbytes // ranks
    assert run(200) - before < one_buffer_a_step / 8
