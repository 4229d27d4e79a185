"""Packed sequences, caches and pages, and the arguments that only shards and caches set."""

import random

import pytest
import torch

from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.compare import BF16, F16, F32, accumulation_dtype, assert_close, leaf, randn
from tests.support.conformance.checks import QKV
from tests.support.conformance.sequences import HEADS, KEY_LAYOUTS, Batch, check_batch, lay_out, run
from tests.support.sequence_oracle import (
    assert_same_gradients,
    attend_each,
    attend_packed,
    int32,
    offsets,
    rotary_tables,
    rotate_one,
)

CAUSAL = {"window_right": 0, "bottom_right": True}


def draw_options(rng, sequences, dtype):
    choices = [
        CAUSAL,
        {"window_left": rng.choice([0, 20, 90])},
        {"softcap": 1.5},
        {"alibi_slopes": torch.rand(sequences, HEADS) / 8},
        {"sinks": randn(HEADS, dtype=accumulation_dtype(dtype))},
        {"dropout_p": 0.2, "seed": torch.tensor([rng.getrandbits(62)])},
    ]
    return {name: value for c in choices if rng.random() < 0.4 for name, value in c.items()}


def dense_batch(backend, rows, keys, dtype=None):
    """Two sequences with no sequence tensor."""
    query, key, value = backend.qkv(rows, keys, 32, dtype, batch=2, heads=HEADS, kv_heads=2)
    places = ([(entry, slice(0, length)) for entry in range(2)] for length in (rows, keys))
    return Batch(dict(zip(QKV, (query, key, value), strict=True)), *places, key, value)


@pytest.mark.parametrize("layout", KEY_LAYOUTS)
@pytest.mark.parametrize("seed", range(6))
def test_prefill_in_every_layout(backend, layout, seed):
    rng = random.Random(f"{layout} {seed}")
    keys = rng.sample([0, 1, 17, 64, 131], 3)
    rows = rng.choice([40, [70, 0, 5], [1, 33, 64]])
    dtype, page = backend.dtypes[seed % len(backend.dtypes)], rng.choice([1, 7, 16, 256])
    check_batch(
        backend, lay_out(rng, rows, keys, layout, dtype, page), **draw_options(rng, 3, dtype)
    )


@pytest.mark.parametrize("layout", KEY_LAYOUTS)
@pytest.mark.parametrize("num_splits", [0, 1, 2, 3, 7, 5000])
def test_decode_in_every_layout(backend, layout, num_splits):
    rng = random.Random(f"{layout} {num_splits}")
    keys, rows = [rng.choice([0, 1, 50]), 600], rng.choice([1, 1, 4, [2, 1], [0, 16]])
    dtype = rng.choice(backend.dtypes)
    batch = lay_out(rng, rows, keys, layout, dtype, page=rng.choice([1, 16, 100]))
    check_batch(
        backend, batch, backward=False, num_splits=num_splits, **draw_options(rng, 2, dtype)
    )


@pytest.mark.parametrize("diagonal", [-(2**40), -75, 13, 500])
@pytest.mark.parametrize("rows", [3, 100])
def test_a_shard_has_its_own_diagonal(backend, diagonal, rows):
    options = {"window_left": 70, "alibi_slopes": torch.rand(2, HEADS) / 8, **CAUSAL}
    check_batch(backend, dense_batch(backend, rows, 140), diagonal=diagonal, **options)


@pytest.mark.parametrize("place", [(3, 5, 70, 16), (2**32 + 1, 7, 2**32 - 2, 2**35 - 11)], ids=str)
@pytest.mark.parametrize("rows", [3, 70])
def test_a_shard_drops_the_weights_of_the_larger_problem(backend, place, rows):
    names = ("batch_offset", "head_offset", "row_offset", "key_offset")
    options = dict(zip(names, place, strict=True), dropout_p=0.4, seed=torch.tensor([-3]))
    check_batch(backend, dense_batch(backend, rows, 90), backward=rows > 3, **options)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("rows", [3, 70])
def test_partial_results_are_wide(backend, dtype, rows):
    batch = dense_batch(backend, rows, 90, dtype)
    out = check_batch(backend, batch, backward=rows > 3, wide_results=True, deterministic=True)
    assert out.dtype == F32 and not torch.equal(out, out.to(dtype).float())


def _spoil(name, index, value):
    def spoil(arguments):
        arguments[name][index] = value

    return spoil


def _spoil_page(value):
    def spoil(arguments):
        arguments["block_table"][1, (arguments["key_ends"][1] - 1) // 16] = value

    return spoil


# Each makes an index of the second sequence of two bad.
BAD_INDICES = {
    "length -1": ("trimmed", _spoil("key_ends", 1, -1)),
    "length past the cache": ("indexed", _spoil("key_ends", 1, 2**31 - 1)),
    "length past the table": ("paged", _spoil("key_ends", 1, 5000)),
    "negative start": ("trimmed", _spoil("key_starts", 1, -(2**31))),
    "start after end": ("paged", _spoil("key_starts", 1, 4000)),
    "negative entry": ("indexed", _spoil("cache_index", 1, -1)),
    "entry past the cache": ("indexed", _spoil("cache_index", 1, 3)),
    "negative page": ("paged", _spoil_page(-1)),
    "page past the pool": ("paged", _spoil_page(10**6)),
    "offset past the keys": ("packed", _spoil("cu_seqlens_k", 2, 10**9)),
    "falling offset": ("packed", _spoil("cu_seqlens_k", 2, 5)),
}


@pytest.mark.parametrize("fault", BAD_INDICES)
@pytest.mark.parametrize("rows", [1, 20])
def test_a_bad_index_raises_on_the_cpu_and_gives_nan_on_a_gpu(backend, fault, rows):
    layout, spoil = BAD_INDICES[fault]
    batch = lay_out(random.Random(0), rows, [30, 150], layout, backend.dtypes[0])
    arguments = batch.arguments | {"num_splits": 2}
    wrt = QKV if rows > 1 and batch.is_differentiable() else ()
    good, _, _ = run(backend, arguments, wrt)
    spoil(arguments)
    if backend.device == "cpu" and backend.name != "triton":  # Its host code reads no index.
        with pytest.raises(RuntimeError, match=r"key_|cache_index|block_table|cu_seqlens_k"):
            run(backend, arguments)
        return
    out, lse, leaves = run(backend, arguments, wrt)
    assert out[1].isnan().all() and lse[1].isnan().all()
    assert_close(out[0], good[0])
    if wrt:
        grad_query, *_ = torch.autograd.grad(out.sum(), leaves)
        assert grad_query[0].isfinite().all() and grad_query[1].isnan().all()


def test_flash_attn_varlen(backend):
    rows, keys, dtype = [33, 0, 70], [50, 9, 70], backend.dtypes[0]
    shapes = (sum(rows), 4, 64), (sum(keys), 2, 64), (sum(keys), 2, 64)
    inputs = [leaf(backend.place(randn(*shape, dtype=dtype))) for shape in shapes]
    tables = [backend.place(offsets(lengths)) for lengths in (rows, keys)]
    with backend.may_decline():
        out = flash_attn_varlen_func(*inputs, *tables, max(rows), max(keys), causal=True).cpu()
    want, _ = attend_packed(*inputs, rows, keys, causal=True)
    assert_close(out, want)
    assert_same_gradients(out, want, inputs)


def test_flash_attn_prefills_then_decodes_over_pages(backend):
    length, dtype = 24, backend.dtypes[0]
    q, (k, v) = randn(2, length, 4, 64, dtype=dtype), randn(2, 2, length, 1, 64, dtype=dtype)
    tables = rotary_tables(length, 8, dtype)
    pools = backend.place(torch.full((2, 12, 4, 1, 64), torch.nan, dtype=dtype))
    pages = backend.place(torch.randperm(12).int().view(2, 6))

    def step(begin, end):
        given = *(x[:, begin:end] for x in (q, k, v)), *tables, int32([begin] * 2)
        new_q, *rest = map(backend.place, given)
        with backend.may_decline():
            return flash_attn_with_kvcache(new_q, *pools, *rest, block_table=pages, causal=True)

    out = torch.cat([step(0, 22), step(22, 23), step(23, 24)], 1)
    turned = ([rotate_one(s, *tables, range(length), True) for s in x] for x in (q, k))
    assert_close(out, torch.stack(next(attend_each(*turned, v, causal=True))))
