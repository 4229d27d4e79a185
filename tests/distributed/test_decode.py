"""Decode over a cache that is sharded by length."""

import math

import pytest
import torch
import torch.distributed as dist

import sdpa
from sdpa.distributed import sharded_decode
from tests.support import oracle
from tests.support.compare import BF16, F32, assert_close, assert_lse_close, randn
from tests.support.distributed.checks import ended_transfers, on_ranks
from tests.support.inputs import qkv

HEADS = 4
OPTIONS = {
    "basic": dict,
    "causal": lambda: {"causal": True},
    "window": lambda: {"causal": True, "window": (25, None)},
    "top left": lambda: {"window": (1, 22), "align": "top_left"},
    "alibi": lambda: {"alibi_slopes": torch.rand(HEADS) / 8},
    "sinks and softcap": lambda: {"sinks": randn(HEADS), "softcap": 2.0, "causal": True},
}


@on_ranks(2, 3, 4)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("options", OPTIONS)
def test_shards_of_unequal_lengths(ranks, rows, options):
    lengths, options = [19, 2, 0, 30][:ranks], OPTIONS[options]()
    query, key, value = qkv(rows, sum(lengths), batch=2, heads=HEADS, kv_heads=2, value_dim=8)
    own = [tensor.split(lengths, 2)[dist.get_rank()] for tensor in (key, value)]
    with sdpa.backend("cpu"):
        out, lse = sharded_decode(query, *own, return_lse=True, **options)
    want, want_lse = oracle.attention(query, key, value, return_lse=True, **options)
    assert_close(out, want)
    assert_lse_close(lse, want_lse)


@on_ranks(3)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("backend", "dtype"), [("cpu", BF16), ("reference", F32)], ids=str)
def test_each_sequence_has_its_own_lengths(ranks, rows, options, backend, dtype):
    filled = torch.tensor([[20, 20, 7], [20, 1, 0], [0, 0, 0], [3, 0, 9]], dtype=torch.int32)
    options, rank = OPTIONS[options](), dist.get_rank()
    query = randn(len(filled), HEADS, rows, 16, dtype=dtype)
    caches = randn(2, ranks, len(filled), 2, 20, 16, dtype=dtype)
    unused = torch.arange(20) >= filled.T[:, :, None]
    caches.masked_fill_(unused[:, :, None, :, None], math.nan)
    with sdpa.backend(backend):
        out = sharded_decode(query, *caches[:, rank], cache_seqlens=filled[:, rank], **options)
    for sequence, lengths in enumerate(filled):
        parts = [caches[:, each, sequence, :, :length] for each, length in enumerate(lengths)]
        want = oracle.attention(query[sequence], *torch.cat(parts, 2), **options)
        assert_close(out[sequence], want)


@on_ranks(2)
def test_a_usual_step_is_two_all_reduces_whose_size_ignores_the_cache(ranks):
    with ended_transfers() as events:
        sharded_decode(*qkv(1, 500, heads=HEADS), causal=True)
    got = [(event.kind, event.bytes) for event in events if event.step > 0]
    assert got == [("all_reduce", 4 * HEADS), ("all_reduce", 4 * HEADS * (16 + 1))]
