"""`flash_attn_func`, its packed forms, and the signatures of the whole module."""

import inspect
import random

import pytest
import torch

import sdpa
from sdpa import flash_attn
from sdpa.flash_attn import flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from tests.support.compare import DTYPES, assert_close, assert_lse_close, leaf, randn
from tests.support.sequence_oracle import assert_same_gradients, attend_each, draw_options

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
}


def test_signatures_are_those_of_flash_attn():
    def signature(name):
        parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
        theirs = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        return ", ".join(str(p.replace(annotation=p.empty)) for p in theirs)

    names = flash_attn.flash_attn_interface.__all__
    assert {name: signature(name) for name in names} == SIGNATURES


@pytest.mark.parametrize("seed", range(16))
def test_matches_float64(isa, seed):
    rng = random.Random(seed)
    dtype, dim = DTYPES[seed % 4], rng.choice([8, 24, 64])
    batch, kv_heads = rng.randint(1, 3), rng.randint(1, 2)
    heads = kv_heads * rng.choice([1, 3])
    rows, keys = rng.choice([1, 7, 65, 130]), rng.choice([1, 7, 65, 130])
    q = leaf(randn(batch, rows, heads, dim), dtype)
    k, v = (leaf(randn(batch, keys, kv_heads, dim), dtype) for _ in range(2))
    options = draw_options(rng, batch, heads)

    out, lse, probs = flash_attn_func(q, k, v, **options, return_attn_probs=True)

    want_out, want_lse = map(torch.stack, attend_each(q, k, v, **options))
    assert out.dtype == dtype and out.is_contiguous() and probs is None
    assert_close(out, want_out)
    assert_lse_close(lse, want_lse, dtype)
    assert_same_gradients(out, want_out, (q, k, v))


def test_packed_forms_pass_on_every_option():
    qkv = leaf(randn(2, 33, 3, 4, 16))
    options = (0.25, 0.3, False, (9, 4), 2.0, torch.rand(4), True, True)

    def run(function, *tensors):
        torch.manual_seed(1)
        out, lse, _ = function(*tensors, *options)
        assert out.is_contiguous()
        return out, lse, torch.autograd.grad(out.square().sum(), qkv)

    want = run(flash_attn_func, *qkv.unbind(2))
    torch.testing.assert_close(run(flash_attn_qkvpacked_func, qkv), want)
    torch.testing.assert_close(run(flash_attn_kvpacked_func, qkv[:, :, 0], qkv[:, :, 1:]), want)


def test_dropout_is_that_of_attention():
    q, k, v = randn(3, 2, 20, 4, 8)
    torch.manual_seed(1)
    got = flash_attn_func(q, k, v, dropout_p=0.5)
    torch.manual_seed(1)
    want = sdpa.attention(*(x.transpose(1, 2) for x in (q, k, v)), dropout_p=0.5)
    assert torch.equal(got, want.transpose(1, 2))
    assert not torch.allclose(got, flash_attn_func(q, k, v))


def test_any_negative_window_side_or_softcap_is_off():
    q, k, v = randn(3, 1, 9, 2, 8)
    got = flash_attn_func(q, k, v, window_size=[-5, -2], softcap=-1.0)
    assert torch.equal(got, flash_attn_func(q, k, v))


@pytest.mark.parametrize(("batch", "rows", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_sizes(batch, rows, keys):
    out = flash_attn_func(randn(batch, rows, 2, 8), *randn(2, batch, keys, 2, 8))
    assert torch.equal(out, torch.zeros(batch, rows, 2, 8))
