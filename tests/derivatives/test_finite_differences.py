"""The CPU kernels of every derivative against finite differences, in float64."""

import random

import pytest
import torch

import sdpa
from sdpa.flash_attn import flash_attn_varlen_func
from tests.support.compare import F64, leaf, randn
from tests.support.derivatives import BACKWARD_TANGENT, TANGENT, formula_calls
from tests.support.inputs import qkv
from tests.support.sequence_oracle import offsets
from tests.support.spying import names, operator_calls

OPTIONS = {
    "causal": True,
    "window": (5, 2),
    "softcap": 1.5,
    "dropout_p": 0.3,
    "return_lse": True,
    "scale": -0.4,
}


def assert_kernels_pass(function, inputs):
    def repeatable(*given):
        torch.manual_seed(0)
        return function(*given)

    inputs, limits = list(map(leaf, inputs)), {"fast_mode": True, "atol": 1e-7, "rtol": 1e-5}
    with formula_calls() as formula, operator_calls() as calls:
        assert torch.autograd.gradcheck(
            repeatable, inputs, check_forward_ad=True, check_undefined_grad=False, **limits
        )
        assert torch.autograd.gradgradcheck(
            repeatable, inputs, check_fwd_over_rev=True, check_undefined_grad=False, **limits
        )
    assert {TANGENT, BACKWARD_TANGENT} <= names(calls) and not formula.called


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_combinations_of_options(isa, on_cpu, seed):
    rng = random.Random(seed)
    rows, kv_heads = rng.choice([1, 3, 19, 70]), rng.choice([1, 2])
    keys = rows + rng.choice([0, 4, 130])
    options = {name: value for name, value in OPTIONS.items() if rng.random() < 0.5}
    learned = {
        "mask": randn(*rng.choice([(rows, keys), (2, 1, 1, keys), (2, 2, rows, 1)]), dtype=F64),
        "sinks": randn(2, dtype=F64),
        "alibi_slopes": torch.rand(rng.choice([(2,), (2, 2)]), dtype=F64) / 8,
    }
    learned = {name: value for name, value in learned.items() if rng.random() < 0.6}

    def attend(query, key, value, *others):
        return sdpa.attention(
            query, key, value, **dict(zip(learned, others, strict=True)), **options
        )

    inputs = qkv(rows, keys, 5, F64, batch=2, heads=2, kv_heads=kv_heads)
    assert_kernels_pass(attend, [*inputs, *learned.values()])


def test_packed_sequences(isa, on_cpu):
    starts = offsets([3, 0, 20])

    def attend(query, key, value, slopes):
        return flash_attn_varlen_func(
            query, key, value, starts, starts, 20, 20, 0.2, causal=True, alibi_slopes=slopes
        )

    inputs = [randn(23, heads, 4, dtype=F64) for heads in (2, 1, 1)]
    assert_kernels_pass(attend, [*inputs, torch.rand(3, 2, dtype=F64)])


def test_missing_and_batched_directions(on_cpu):
    def attend(*inputs):
        return sdpa.attention(*inputs, causal=True, return_lse=True)

    inputs = list(map(leaf, qkv(3, 4, 2, F64)))
    both = {"fast_mode": True, "check_batched_grad": True}
    with formula_calls() as formula:
        assert torch.autograd.gradcheck(
            attend, inputs, check_forward_ad=True, check_batched_forward_grad=True, **both
        )
        assert torch.autograd.gradgradcheck(attend, inputs, check_fwd_over_rev=True, **both)
    assert not formula.called
