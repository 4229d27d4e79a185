"""Memory falls with the number of ranks, and does not grow with the number of steps."""

import ctypes
import gc
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from sdpa import distributed
from sdpa.distributed import TensorParallelAttention, ring_attention, shard
from tests.support.compare import leaf, randn
from tests.support.distributed.checks import FORMS, on_ranks
from tests.support.inputs import qkv
from tests.support.spying import peak_tensor_bytes


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@on_ranks(6)
@pytest.mark.parametrize("causal", [False, True])
def test_a_ranks_peak_depends_only_on_its_shard(ranks, causal):
    """So at a given length it falls as 1 / ranks.

    Under a causal mask a rank holds less near either end of the ring, and five ranks are the fewest
    to fill every buffer. So a sixth joins in the middle, where it leaves the others' places alone.
    """
    inputs, others = [leaf(tensor) for tensor in qkv(256, 256, 64)], [0, 1, 3, 4, 5]
    five = dist.new_group(others)

    def peak(group):
        def step():
            torch.autograd.grad(ring_attention(*inputs, causal=causal, group=group).sum(), inputs)

        return peak_tensor_bytes(step)

    with_six, with_five = peak(None), peak(five) if dist.get_rank() in others else 0
    highest = torch.tensor(with_five)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    assert with_six < 16 * inputs[0].nbytes
    assert with_six <= 1.05 * (with_five or highest)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("ranks", "form", "compiled"),
    [
        (2, FORMS[0], False),
        pytest.param(2, FORMS[0], True, marks=pytest.mark.slow),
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
