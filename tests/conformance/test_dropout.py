"""Every backend drops the weights that docs/ops.md names, in backward and recomputation too."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sdpa
from tests.support.compare import BF16, F32, leaf, randn
from tests.support.conformance.checks import QKV, check, check_drop_in, next_dropout_keep


def weights_probe(backend, rows, keys):
    """Inputs whose output is the matrix of weights, all equal before dropout."""
    query, key, _ = backend.qkv(rows, keys, keys, batch=2, heads=4, kv_heads=2)
    return query * 0, key, torch.eye(keys, dtype=key.dtype).repeat(2, 2, 1, 1)


@pytest.mark.parametrize("dropout_p", [1e-6, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("rows", [2, 70])
def test_pattern_is_the_documented_one(backend, dropout_p, rows):
    inputs = weights_probe(backend, rows, 150)
    keep = next_dropout_keep(backend, (2, 4, rows, 150), dropout_p)
    kept = check_drop_in(backend, *inputs, dropout_p=dropout_p, wrt=()).out != 0
    assert torch.equal(kept, keep)
    assert kept.double().mean() == pytest.approx(1 - dropout_p, abs=2.5 / kept.numel() ** 0.5)


def test_each_call_draws_anew_and_a_seed_repeats_it(backend):
    inputs = [backend.place(t) for t in weights_probe(backend, 20, 32)]
    backend.require(*inputs, dropout_p=0.5)
    attend = partial(sdpa.attention, *inputs, dropout_p=0.5)
    torch.manual_seed(7)
    first, second = attend(), attend()
    torch.manual_seed(7)
    assert torch.equal(attend(), first)
    assert not torch.equal(second, first)


@pytest.mark.parametrize("rows", [2, 40])
def test_dropping_everything_gives_zeros_and_the_true_lse(backend, rows):
    got = check(backend, *backend.qkv(rows, 50), dropout_p=1.0, return_lse=True)
    assert not got.out.any() and not got.grad_value.any()


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("rows", [3, 130])
@pytest.mark.parametrize("with_mask", [False, True])
def test_window_that_starts_inside_a_philox_block(backend, dtype, rows, with_mask):
    inputs = backend.qkv(rows, 203, dtype=dtype, batch=2, heads=4, kv_heads=2)
    mask = {"mask": randn(rows, 203)} if with_mask else {}
    check(backend, *inputs, window=(45, 2), dropout_p=0.3, wrt=(*QKV, *mask), **mask)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_pattern(backend, reentrant):
    inputs = [backend.place(t) for t in backend.qkv(50, 70)]
    backend.require(*map(leaf, inputs), dropout_p=0.3)
    attend = partial(sdpa.scaled_dot_product_attention, dropout_p=0.3)
    # Not derived from the output, whose last bit may differ where the first run has no gradient.
    grad_out = torch.randn_like(inputs[0])

    def step(function):
        torch.manual_seed(1)
        leaves = [t.clone().requires_grad_() for t in inputs]
        out = function(*leaves)
        out.backward(grad_out)
        return out, *(t.grad for t in leaves)

    recomputed = step(partial(checkpoint, attend, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, step(attend))
