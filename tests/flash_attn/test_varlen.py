"""Variable-length batches, packed by cumulative offsets."""

import random

import pytest
import torch

from sdpa.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from tests.support.compare import DTYPES, F64, assert_close, assert_lse_close, leaf, randn
from tests.support.sequence_oracle import (
    assert_same_gradients,
    attend_packed,
    draw_options,
    offsets,
    scatter_to_pages,
)


def varlen(q, k, v, rows, keys, **options):
    return flash_attn_varlen_func(
        q, k, v, offsets(rows), offsets(keys), max(rows), max(keys), **options
    )


def draw_batch(rng, dtype):
    sequences, kv_heads, dim = rng.randint(1, 5), rng.randint(1, 2), rng.choice([5, 16, 64])
    heads = kv_heads * rng.choice([1, 2, 3])
    rows = rng.choices(rng.choice([[0, 1, 2], [0, 1, 17, 64, 131]]), k=sequences)
    keys = rng.choices([0, 1, 17, 64, 131, 300], k=sequences)
    q = leaf(randn(sum(rows), heads, dim), dtype)
    k, v = (leaf(randn(sum(keys), kv_heads, dim), dtype) for _ in range(2))
    return (q, k, v, rows, keys), draw_options(rng, sequences, heads)


@pytest.mark.parametrize("seed", range(40))
def test_matches_float64(isa, seed):
    dtype = DTYPES[seed % 4]
    batch, options = draw_batch(random.Random(seed), dtype)

    out, lse, _ = varlen(*batch, **options, return_attn_probs=True)

    want_out, want_lse = attend_packed(*batch, **options)
    assert out.dtype == dtype and out.is_contiguous()
    assert_close(out, want_out)
    assert_lse_close(lse, want_lse, dtype)
    assert_same_gradients(out, want_out, batch[:3])


@pytest.mark.parametrize("page", [1, 3, 16, 100, 256])
@pytest.mark.parametrize("seed", range(4))
def test_paged_matches_float64(isa, seed, page):
    rng = random.Random(seed * 1000 + page)
    batch, options = draw_batch(rng, DTYPES[seed])
    q, k, v, rows, keys = batch
    dense = [torch.nn.utils.rnn.pad_sequence(x.detach().split(keys), True) for x in (k, v)]
    pools, table = scatter_to_pages(rng, dense, [range(n) for n in keys], page)

    out = varlen(q.detach(), *pools, rows, keys, **options, block_table=table)

    assert_close(out, attend_packed(*batch, **options)[0])


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_gradcheck(isa, dropout_p):
    rows, keys = [3, 0, 4, 2], [5, 2, 2, 0]
    inputs = [leaf(randn(9, heads, 3, dtype=F64)) for heads in (2, 1, 1)]
    options = {"window_size": (2, 1), "softcap": 2.0, "alibi_slopes": torch.rand(4, 2)}

    def attend(q, k, v):
        torch.manual_seed(1)
        out, lse, _ = varlen(
            q, k, v, rows, keys, **options, dropout_p=dropout_p, return_attn_probs=True
        )
        return out, lse[lse.isfinite()]

    assert torch.autograd.gradcheck(attend, inputs)


def test_equal_lengths_drop_the_same_weights_as_a_dense_batch(isa):
    q, k, v = randn(3, 4, 21, 2, 8)
    torch.manual_seed(1)
    want = flash_attn_func(q, k, v, dropout_p=0.4)
    torch.manual_seed(1)
    got = varlen(*(x.flatten(0, 1) for x in (q, k, v)), [21] * 4, [21] * 4, dropout_p=0.4)
    assert_close(got, want.flatten(0, 1))


def test_tokens_past_the_last_offset_are_ignored(isa):
    lengths = [5, 70]
    padded = randn(3, 80, 2, 8)
    padded[:, 75:] = torch.nan
    q, k, v = (leaf(x) for x in padded)

    out = varlen(q, k, v, lengths, lengths)

    want, _ = attend_packed(q[:75], k[:75], v[:75], lengths, lengths)
    want = torch.cat([want, torch.zeros(5, 2, 8)])
    assert_close(out, want)
    assert_same_gradients(out, want, (q, k, v))


def test_nan_stays_in_its_sequence(isa):
    lengths = [9, 9, 9]
    q, k, v = randn(3, 27, 2, 8)
    k[9:18] = v[9:18] = torch.nan
    assert_close(varlen(q, k, v, lengths, lengths), attend_packed(q, k, v, lengths, lengths)[0])


def test_no_sequences():
    q = randn(0, 2, 8)
    assert flash_attn_varlen_func(q, q, q, offsets([]), offsets([]), 0, 0).shape == q.shape


def test_strided_offsets_and_tensor_maxima():
    lengths = [4, 11]
    q, k, v = randn(3, 15, 2, 8)
    strided, longest = offsets(lengths).repeat_interleave(2)[::2], torch.tensor(11)
    got = flash_attn_varlen_func(q, k, v, strided, strided, longest, longest)
    assert torch.equal(got, varlen(q, k, v, lengths, lengths))


def test_packed_forms_pass_on_every_option():
    qkv, cu = leaf(randn(33, 3, 4, 16)), offsets([20, 0, 13])
    options = (0.25, 0.3, False, (9, 4), 2.0, torch.rand(3, 4), True, True)

    def run(function, *arguments):
        torch.manual_seed(1)
        out, lse, _ = function(*arguments, *options)
        return out, lse, torch.autograd.grad(out.square().sum(), qkv)

    want = run(flash_attn_varlen_func, *qkv.unbind(1), cu, cu, 20, 20)
    torch.testing.assert_close(run(flash_attn_varlen_qkvpacked_func, qkv, cu, 20), want)
    got = run(flash_attn_varlen_kvpacked_func, qkv[:, 0], qkv[:, 1:], cu, cu, 20, 20)
    torch.testing.assert_close(got, want)
