"""FLOP counts and the table of `python -m sdpa run` include distributed calls."""

from unittest.mock import patch

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sdpa
from sdpa import distributed
from sdpa._core import tally
from sdpa.distributed import TensorParallelAttention, ring_attention, shard, sharded_decode
from tests.support.compare import leaf, randn
from tests.support.distributed.checks import FORMS, HEADS, on_ranks
from tests.support.inputs import qkv


def flops_of(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        if out.requires_grad:
            out.sum().backward()
    return counter.get_total_flops()


@on_ranks(3)
@pytest.mark.parametrize("form", FORMS)
def test_a_rank_counts_its_share_of_attention(ranks, form):
    whole = qkv(12, 24, heads=HEADS, value_dim=8)
    own = flops_of(getattr(distributed, form), *[leaf(shard(tensor, 2)) for tensor in whole])
    assert own * ranks == flops_of(sdpa.attention, *map(leaf, whole)) > 0


@on_ranks(3)
def test_a_rank_counts_its_own_keys_in_decode(ranks):
    assert flops_of(sharded_decode, *qkv(1, 10, 16, batch=1, heads=2)) == 2 * 2 * 10 * (16 + 16)


@on_ranks(3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_rank_counts_its_share_of_a_layer(ranks, sequence_parallel):
    length, width = 12, 24
    layer, x = (
        TensorParallelAttention(width, 3, sequence_parallel=sequence_parallel),
        randn(1, length, width),
    )
    projections, attention = 3 * 4 * 2 * length * width**2, 7 * 2 * length**2 * width
    own = flops_of(layer, leaf(shard(x, 1) if sequence_parallel else x))
    assert own * ranks == projections + attention


@on_ranks(2)
def test_the_table_lists_calls_across_ranks(ranks):
    with patch.object(tally, "current", tally.Tally()) as counts:
        for _ in range(2):
            ring_attention(*qkv(8, 8), causal=True)
        sharded_decode(*qkv(1, 6))
        torch.compile(ring_attention, backend="eager", fullgraph=True)(*qkv(8, 8))
    assert [" ".join(line.split()) for line in counts.table().splitlines()[2:]] == [
        "cpu 2 8 8 cpu float32, causal, across ranks",
        "cpu 1 1 6 cpu float32, across ranks",
        "cpu compiled - - cpu float32, across ranks",
    ]
