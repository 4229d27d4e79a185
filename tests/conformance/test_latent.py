"""Multi-head latent attention's decode: key dim 576, and values that are the keys' first 512."""

import random

import pytest
import torch

import sdpa
from sdpa.flash_attn import flash_attn_with_kvcache
from tests.support import oracle
from tests.support.compare import BF16, F16, assert_close, randn
from tests.support.conformance.checks import check
from tests.support.quantized import quantized_with_holes, widened
from tests.support.sequence_oracle import int32, scatter_to_pages

BACKEND_NAMES = ("cpu", "reference", "triton")
KEY_DIM, VALUE_DIM = 576, 512


@pytest.mark.parametrize("byte", [None, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("rows", "heads", "num_splits"), [(1, 40, 2), (3, 6, 0)])
def test_a_paged_cache(backend, rows, heads, num_splits, byte):
    lengths = [70, 33]
    query, dense = randn(2, rows, heads, KEY_DIM, dtype=BF16), randn(2, 70, 1, KEY_DIM, dtype=BF16)
    (cache,), table = scatter_to_pages(random.Random(0), [dense], list(map(range, lengths)), 16)
    scales = None
    if byte is not None:
        cache, scales = quantized_with_holes(cache, byte)
        dense = widened(*sdpa.quantize(dense, byte))
    given = query, cache, int32(lengths), table, scales
    placed, cache, ends, table, scales = map(backend.place, given)
    out = flash_attn_with_kvcache(
        placed, cache, cache[..., :VALUE_DIM], cache_seqlens=ends, block_table=table,
        causal=True, num_splits=num_splits, k_scales=scales, v_scales=scales,
    )  # fmt: skip
    for got, own, keys, length in zip(out, query, dense, lengths, strict=True):
        own, keys = own.transpose(0, 1), keys[:length].transpose(0, 1)
        want = oracle.attention(own, keys, keys[..., :VALUE_DIM], causal=True)
        assert_close(got.transpose(0, 1), want)


@pytest.mark.parametrize(
    ("dim", "columns"),
    [(576, slice(64, None)), (530, slice(512)), (300, slice(None)), (576, slice(500))],
    ids=str,
)
def test_other_views_of_the_keys(backend, dim, columns):
    query, key, _ = backend.qkv(20, 40, dim, F16, heads=2, kv_heads=1)
    options = {"mask": torch.rand(20, 40) < 0.8, "sinks": randn(2), "return_lse": True}
    check(backend, query, key, key[..., columns], wrt=(), **options)


def test_values_that_only_look_like_the_keys(backend):
    query, key, other = backend.qkv(1, 40, KEY_DIM, F16)
    check(backend, query, key, other[..., :VALUE_DIM], wrt=())
    key, scales = sdpa.quantize(key, torch.int8)
    query, key, *both = map(backend.place, (query, key, scales, 2 * scales))
    out = sdpa.attention(query, key, key[..., :VALUE_DIM], key_scales=both[0], value_scales=both[1])
    exact = widened(key.cpu(), scales)
    assert_close(out, oracle.attention(query.cpu(), exact, 2 * exact[..., :VALUE_DIM]))
