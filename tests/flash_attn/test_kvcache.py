"""`flash_attn_with_kvcache`. Every slot that a sequence does not use holds NaN."""

import random

import pytest
import torch

from sdpa.flash_attn import flash_attn_func, flash_attn_with_kvcache
from tests.support import machine
from tests.support.compare import DTYPES, assert_close, assert_lse_close, leaf, randn
from tests.support.sequence_oracle import (
    assert_same_bits,
    attend_each,
    draw_options,
    int32,
    rotary_tables,
    rotate_one,
    scatter_to_pages,
)


def keep_only(cache, entries, used):
    kept = torch.full_like(cache, torch.nan)
    for entry, slots in zip(entries, used, strict=True):
        kept[entry, slots.start : slots.stop] = cache[entry, slots.start : slots.stop]
    return kept


@pytest.mark.parametrize("layout", ["basic", "indexed", "paged"])
@pytest.mark.parametrize("seed", range(32))
def test_matches_float64(isa, layout, seed):
    rng = random.Random(f"{layout} {seed}")
    dtype, dim, capacity = DTYPES[seed % 4], rng.choice([6, 32, 80]), rng.choice([80, 700])
    batch, kv_heads = rng.randint(1, 4), rng.randint(1, 2)
    heads, rows = kv_heads * rng.choice([1, 3, 8]), rng.choice([1, 1, 2, 5, 70])
    new = rng.choice([None, 0, 1, rows, rows])
    room = capacity - max(rows, new or 0)
    lengths = [rng.choice([0, room, rng.randint(0, room)]) for _ in range(batch)]
    padded = rng.random() < 0.5
    starts = [rng.randint(0, n) if padded else 0 for n in lengths]
    entries = rng.sample(range(batch + 2), batch) if layout == "indexed" else range(batch)
    old = [range(start, n) for start, n in zip(starts, lengths, strict=True)]
    used = [range(slots.start, slots.stop + (new or 0)) for slots in old]

    q = want_q = randn(batch, rows, heads, dim, dtype=dtype)
    full = randn(2, batch + 2, capacity, kv_heads, dim, dtype=dtype)
    caches = [keep_only(x, entries, old) for x in full]
    options = draw_options(rng, batch, heads)
    arguments = {"cache_seqlens": int32(lengths), "num_splits": rng.choice([0, 0, 1, 3, 50])}
    if new is not None:
        k, v = randn(2, batch, new, kv_heads, dim, dtype=dtype)
        arguments |= {"k": k, "v": v}
        if rng.random() < 0.6:
            cos, sin = rotary_tables(capacity, rng.choice([1, dim // 2]), dtype)
            interleaved = rng.random() < 0.5
            arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}

            def rotate(batch, step):
                rotated = [
                    rotate_one(x, cos, sin, [n + step * i for i in range(len(x))], interleaved)
                    for x, n in zip(batch, lengths, strict=True)
                ]
                return torch.stack(rotated)

            k = rotate(k, 1)
            want_q = rotate(q, options["causal"] or options["window_size"] != (-1, -1))
        for s, (entry, n) in enumerate(zip(entries, lengths, strict=True)):
            full[:, entry, n : n + new] = torch.stack([k[s], v[s]])
    want_caches = [keep_only(x, entries, used) for x in full]
    if padded:
        arguments["cache_leftpad"] = int32(starts)
    if layout == "indexed":
        arguments["cache_batch_idx"] = int32(entries)
    if layout == "paged":
        page = rng.choice([1, 2, 7, 16, 100, 256])
        caches, arguments["block_table"] = scatter_to_pages(random.Random(0), caches, used, page)
        want_caches, _ = scatter_to_pages(random.Random(0), want_caches, used, page)

    out, lse = flash_attn_with_kvcache(q, *caches, **arguments, **options, return_softmax_lse=True)

    ks, vs = ([x[e, u.start : u.stop] for e, u in zip(entries, used, strict=True)] for x in full)
    want_out, want_lse = map(torch.stack, attend_each(want_q, ks, vs, **options))
    assert out.dtype == dtype and out.is_contiguous()
    assert_close(out, want_out)
    assert_lse_close(lse, want_lse, dtype)
    assert_close(caches[0], want_caches[0])
    assert_same_bits(caches[1], want_caches[1])
    assert arguments["cache_seqlens"].tolist() == lengths


@pytest.mark.parametrize("page", [None, 1, 5])
@pytest.mark.parametrize("window_size", [(-1, -1), (6, 0)])
def test_decoding_token_by_token_equals_one_prefill(isa, page, window_size):
    length = 40
    q, (k, v) = randn(2, length, 4, 16), randn(2, 2, length, 2, 16)
    cos, sin = rotary_tables(length, 4, torch.float32)
    options = {"causal": True, "window_size": window_size, "alibi_slopes": torch.rand(4)}
    table = None if page is None else torch.randperm(2 * length // page).int().view(2, -1)

    def run(step):
        caches = torch.full((2, 2 * length // (page or length), page or length, 2, 16), torch.nan)
        outs = []
        for n in range(0, length, step):
            q_n, k_n, v_n = (x[:, n : n + step] for x in (q, k, v))
            outs.append(
                flash_attn_with_kvcache(
                    q_n, *caches, k_n, v_n, cos, sin, n, block_table=table, **options
                )
            )
        return torch.cat(outs, 1), caches

    (decoded, decoded_caches), (prefilled, prefilled_caches) = run(1), run(length)
    assert_close(decoded, prefilled)
    assert torch.equal(decoded_caches, prefilled_caches)
    rotated = (
        torch.stack([rotate_one(s, cos, sin, range(length), True) for s in x]) for x in (q, k)
    )
    assert_close(prefilled, flash_attn_func(*rotated, v, **options))


def test_without_lengths_the_whole_cache_is_used():
    q, (k, v) = randn(2, 1, 4, 8), randn(2, 2, 12, 2, 8)
    want = flash_attn_func(q, k, v)
    assert_close(flash_attn_with_kvcache(q, k, v), want)
    pools, table = scatter_to_pages(random.Random(0), (k, v), [range(12)] * 2, 4)
    assert_close(flash_attn_with_kvcache(q, *pools, block_table=table), want)
    got = flash_attn_with_kvcache(q, k, v, cache_leftpad=int32([3, 3]))
    assert_close(got, flash_attn_func(q, k[:, 3:], v[:, 3:]))


def test_sequences_may_share_what_they_only_read():
    q, (k, v) = randn(3, 1, 2, 8), randn(2, 1, 12, 2, 8)
    got = flash_attn_with_kvcache(q, k, v, cache_seqlens=9, cache_batch_idx=int32([0, 0, 0]))
    assert_close(got, flash_attn_func(q, *(x[:, :9].expand(3, -1, -1, -1) for x in (k, v))))


def test_the_last_of_two_writers_to_one_slot_wins():
    caches, (q, k, v) = torch.zeros(2, 1, 512, 4, 64), randn(3, 2, 512, 4, 64)
    with machine.threads(2):
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, cache_batch_idx=int32([0, 0]))
    assert torch.equal(caches[:, 0], torch.stack([k[1], v[1]]))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 2, 1), (1, 0, 2, 3)])
def test_strided_caches_with_their_own_value_dim_are_written_in_place(order):
    q, k, v = randn(2, 3, 4, 8), randn(2, 10, 2, 8), randn(2, 10, 2, 5)
    caches = [x.permute(order).contiguous().permute(order) for x in (k, v)]
    for cache in caches:
        cache[:, 7:] = torch.nan
    out = flash_attn_with_kvcache(q, *caches, k[:, 7:], v[:, 7:], cache_seqlens=7)
    assert torch.equal(caches[0], k) and torch.equal(caches[1], v)
    assert_close(out, torch.stack(next(attend_each(q, k, v))))


def test_is_not_differentiable_like_the_original():
    q, k, v = (leaf(x) for x in randn(3, 1, 1, 2, 8))
    caches = torch.zeros(2, 1, 4, 2, 8)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    assert not out.requires_grad and not caches.requires_grad


def test_autograd_notices_an_append_to_a_tensor_it_saved():
    q, k_cache, v_cache = leaf(randn(1, 1, 2, 8)), randn(1, 4, 2, 8), randn(1, 4, 2, 8)
    out = flash_attn_func(q, k_cache, v_cache)
    flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_leave_the_cache_its_dtype(mode):
    with mode():
        (q, k, v), caches = randn(3, 1, 1, 2, 8), torch.zeros(2, 1, 4, 2, 8)
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    assert torch.equal(caches[:, :, :1], torch.stack([k, v]))
    torch.testing.assert_close(out, v)
