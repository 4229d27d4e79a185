"""A sequence's forward result has the same bits alone, in any company, and on any threads."""

import random

import pytest
import torch

import sdpa
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support import machine
from tests.support.compare import DTYPES, randn
from tests.support.sequence_oracle import int32, offsets

PAGE = 16


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 300))]
)
def test_alone_batched_packed_and_paged(isa, on_cpu, seed):
    rng = random.Random(seed)
    rows, keys = rng.choice([1, 1, 1, 2, 5, 20, 150]), rng.choice([150, 700, 2100])
    (heads, kv_heads), dim = (
        rng.choice([(2, 2), (2, 2), (4, 1), (64, 1)]),
        rng.choice([24, 64, 128]),
    )
    heads = min(heads, 4) if rows > 5 else heads
    dtype, left = rng.choice([DTYPES[0], *DTYPES]), rng.choice([-1, -1, 77, 601])
    is_quantized = rng.random() < 0.25

    def states(*lead):
        """Keys, values and their scales, in flash-attn's layout."""
        k, v = randn(2, *lead, kv_heads, dim, dtype=dtype)
        if not is_quantized:
            return [k, v]
        (k, k_scales), (v, v_scales) = (sdpa.quantize(each, torch.int8) for each in (k, v))
        return [k, v, k_scales, v_scales]

    def named(parts, *names):
        return dict(zip(names or ("k_scales", "v_scales"), parts[2:], strict=False))

    q, own, others = randn(3, rows, heads, dim, dtype=dtype), states(1, keys), states(3, 2400)
    options = {"causal": True, "window_size": (left, 0)}

    def alone():
        query, *parts = (each.transpose(1, 2).contiguous() for each in (q[1:2], *own))
        scales, window = named(parts, "key_scales", "value_scales"), (None if left < 0 else left, 0)
        return sdpa.attention(query, *parts[:2], window=window, **scales)[0].transpose(0, 1)

    def cached(parts, **tables):
        ends, starts = int32([2400, 5 + keys, 200]), int32([0, 5, 1])
        tables |= {"cache_seqlens": ends, "cache_leftpad": starts}
        return flash_attn_with_kvcache(q, *parts[:2], **named(parts), **tables, **options)[1]

    def paged():
        order = torch.randperm(3 * 2400 // PAGE)
        pools = [each.flatten(0, 1).unflatten(0, (-1, PAGE))[order] for each in others]
        return cached(pools, block_table=order.argsort().int().view(3, -1))

    def packed():
        queries = torch.cat([randn(90, heads, dim, dtype=dtype), q[1], q[0, :1]])
        parts = [torch.cat([x[0, :333], y[0], x[2]]) for x, y in zip(others, own, strict=True)]
        starts = offsets([90, rows, 1]), offsets([333, keys, 2400])
        out = flash_attn_varlen_func(
            queries, *parts[:2], *starts, 150, 2400, **named(parts), **options
        )
        return out[90:-1]

    for whole, part in zip(others, own, strict=True):
        whole[1, 5 : 5 + keys] = part[0]
    with machine.threads(1):
        want = alone()
    for threads in (2, 7):
        with machine.threads(threads):
            results = {
                "alone": alone(),
                "cached": cached(others),
                "paged": paged(),
                "packed": packed(),
            }
        assert [name for name, got in results.items() if not torch.equal(got, want)] == []
