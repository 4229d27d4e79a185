"""Appending to 8-bit caches, and to caches whose early pages have been freed."""

import random
from unittest import mock

import pytest
import torch

import sdpa
from sdpa._ops import cache as _cache
from sdpa.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.compare import DTYPES, F32, assert_close, leaf, randn
from tests.support.quantized import bits, each_byte, uneven, widened
from tests.support.sequence_oracle import int32, offsets, rotary_tables


@pytest.fixture(params=["cpu", "any device"])
def append(request):
    if request.param == "cpu":
        yield request.param
        return
    others = {"APPEND": _cache.cache_append, "QUANTIZED_APPEND": _cache.quantized_cache_append}
    with mock.patch.multiple("sdpa.flash_attn._kvcache", **others):
        yield request.param


def empty_caches(byte, *shape):
    caches = torch.full((2, *shape), 0xFF, dtype=torch.uint8).view(byte)
    scales = torch.full((2, *shape[:-1]), torch.nan)
    return dict(
        zip(("k_cache", "v_cache", "k_scales", "v_scales"), (*caches, *scales), strict=True)
    )


@each_byte
@pytest.mark.parametrize("seed", range(8))
def test_steps_store_what_quantize_gives(append, byte, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 4]
    is_paged, tables = seed // 4, rotary_tables(64, 4, F32) if rng.random() < 0.6 else ()
    table = torch.randperm(16).int().view(2, 8) if is_paged else None
    caches = empty_caches(byte, *((16, 8) if is_paged else (2, 64)), 2, 12)
    q, k, v = randn(2, 50, 4, 12, dtype=dtype), *uneven(randn(2, 2, 50, 2, 12, dtype=dtype))
    options = dict(zip(("rotary_cos", "rotary_sin"), tables, strict=False), block_table=table)
    outs = [
        flash_attn_with_kvcache(
            q[:, a:b], k=k[:, a:b], v=v[:, a:b], cache_seqlens=a, causal=True, **caches, **options
        )
        for a, b in ((0, 45), (45, 46), (46, 50))
    ]
    if tables:
        q, k = (_cache.ROTARY(each, *tables, int32([0, 0])) for each in (q, k))
    held = [x[table.long()].flatten(1, 2) if is_paged else x for x in caches.values()]
    assert all(scales[:, 50:].isnan().all() for scales in held[2:])
    for new, values, scales in zip((k, v), held[:2], held[2:], strict=True):
        want, want_scales = sdpa.quantize(new, byte)
        if append == "cpu" or not tables:  # Otherwise the rotation may round differently.
            assert torch.equal(bits(values[:, :50]), bits(want))
        assert_close(scales[:, :50], want_scales, dtype if dtype.itemsize == 2 else F32)
    exact = [widened(held[at][:, :50], held[at + 2][:, :50]) for at in (0, 1)]
    assert_close(torch.cat(outs, 1), flash_attn_func(q.double(), *exact, causal=True))


@each_byte
@pytest.mark.parametrize("shares_scales", [False, True])
@pytest.mark.parametrize("first_column", [0, 4])
def test_a_latent_cache_is_written_once(append, byte, shares_scales, first_column):
    caches, columns = empty_caches(byte, 1, 9, 1, 12), slice(first_column, first_column + 8)
    caches["v_cache"] = caches["k_cache"][..., columns]
    caches["v_scales"] = caches["k_scales" if shares_scales else "v_scales"]
    q, k = randn(1, 9, 4, 12), randn(1, 9, 1, 12).index_fill(3, torch.tensor(3), 5.0)
    out = flash_attn_with_kvcache(q, k=k, v=k[..., columns], cache_seqlens=0, **caches)
    exact = widened(*sdpa.quantize(k, byte))
    assert_close(out, flash_attn_func(q.double(), exact, exact[..., columns]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"v_scales": None}, "v_scales must be given"),
        (lambda c: {"k_scales": None, "v_scales": None}, "k_scales must be given"),
        (lambda c: {"v_scales": c["v_scales"].transpose(1, 2)}, "v_scales must"),
        (lambda c: {"v_scales": c["v_scales"][:, :, :1]}, "v_scales must have shape"),
        (lambda c: {"v_scales": c["v_scales"][:1].expand(2, -1, -1)}, "memory of its own"),
        (lambda c: {"v_scales": c["k_scales"]}, "must be two tensors"),
        (lambda c: {"v_scales": c["v_scales"].half()}, "v_scales must be float32"),
        (lambda c: {"v_scales": leaf(c["v_scales"])}, "have no gradient"),
        (lambda c: {"v": torch.ones(2, 3, 2, 8).char()}, "v must"),
        (lambda c: dict.fromkeys(("k_cache", "v_cache"), randn(2, 9, 2, 8)), "scales need int8"),
    ],
)
def test_a_bad_call_changes_nothing(append, change, message):
    caches, (q, k, v) = empty_caches(torch.int8, 2, 9, 2, 8), randn(3, 2, 3, 2, 8)
    before = [bits(each).clone() for each in caches.values()]
    with pytest.raises(RuntimeError, match=message):
        flash_attn_with_kvcache(q, cache_seqlens=1, **{"k": k, "v": v} | caches | change(caches))
    assert all(map(torch.equal, before, map(bits, caches.values())))


@each_byte
@pytest.mark.parametrize("is_paged", [False, True])
def test_varlen(byte, is_paged):
    q, starts = randn(30, 4, 8), (offsets([1, 29]), offsets([16, 48]))
    stored = [
        sdpa.quantize(uneven(randn(*((4, 16) if is_paged else (64,)), 2, 8)), byte) for _ in "kv"
    ]
    (k, k_scales), (v, v_scales) = stored
    options = {"causal": True, "block_table": int32([[3, -1, -1], [2, 0, 1]]) if is_paged else None}
    got = flash_attn_varlen_func(
        q, k, v, *starts, 29, 48, k_scales=k_scales, v_scales=v_scales, **options
    )
    exact = [widened(*each) for each in stored]
    assert_close(got, flash_attn_varlen_func(q.double(), *exact, *starts, 29, 48, **options))


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step(backend, is_latent):
    def step(q, k, caches):
        caches = caches | {"v_cache": caches["k_cache"][..., :4]} if is_latent else caches
        v = k[..., :4] if is_latent else -k
        out = flash_attn_with_kvcache(q, k=k, v=v, cache_seqlens=0, **caches)
        return out, sdpa.quantize(out[0], torch.int8)

    def new_caches():
        return {name: each.clone() for name, each in empty_caches(torch.int8, 2, 9, 2, 8).items()}

    (q, k), eager, compiled = randn(2, 2, 3, 2, 8), new_caches(), new_caches()
    torch.compiler.reset()
    got = torch.compile(step, backend=backend, fullgraph=True)(q, k, compiled)
    torch.testing.assert_close((got, compiled), (step(q, k, eager), eager), equal_nan=True)


@pytest.mark.parametrize("rows", [1, 3])
def test_an_append_needs_only_the_pages_in_its_windows(append, rows):
    (q, k, v), table = randn(3, 1, rows, 2, 8), torch.arange(9).int()[None]
    caches = randn(2, 9, 4, 2, 8)

    def attend(first_page):
        own = table.where(table >= first_page, -1)
        return flash_attn_with_kvcache(
            q, *caches, k, v, cache_seqlens=30, block_table=own, window_size=(7, 0)
        )

    before = caches.clone()
    with pytest.raises(RuntimeError):  # The first row sees slot 23, the last of page 5.
        attend(6)
    assert torch.equal(caches, before)
    assert torch.equal(attend(5), attend(0))
