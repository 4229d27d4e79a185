"""Seeded random functions in the CPU kernels, against the same functions on float64 tensors."""

import math
import random

import pytest
import torch

import sdpa
from sdpa.flex_attention import create_block_mask
from tests.support import oracle, random_functions
from tests.support.compare import DTYPES, F32, F64, accumulation_dtype, assert_close, leaf, randn
from tests.support.random_functions import LEARNED, captures, sources

pytestmark = pytest.mark.usefixtures("isa", "on_cpu")


def seeds(quick, full):
    return [*range(quick), *[pytest.param(n, marks=pytest.mark.slow) for n in range(quick, full)]]


def by_formula(query, key, value, score_mod, mask_mod, **options):
    """The functions become a bias, which the oracle adds to the same scores."""
    key_heads = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key_heads.mT / math.sqrt(query.shape[3])
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    bias = torch.where(mask_mod(*indices), score_mod(scores, *indices) - scores, -math.inf)
    return oracle.attention(query, key, value, mask=bias, return_lse=True, **options)


def problem(seed, dtype, rows, keys, heads=4, dim=8):
    """The leaves, and attention on them in the kernels and by the formula."""
    torch.manual_seed(seed)
    rng, texts = random.Random(seed), sources(seed)
    captured = captures(2, heads, rows, keys, accumulation_dtype(dtype))
    inputs = [randn(2, heads, rows, dim), *randn(2, 2, heads // 2, keys, dim)]
    leaves = [*[each.to(dtype) for each in inputs], *[captured[name] for name in LEARNED]]
    options = rng.choice([{}, {}, {"causal": True}, {"window": (70, 20), "align": "top_left"}])
    block_size = rng.choice([128, 32, (64, 16), 1, (7, 45)])

    def functions(tensors):
        named = captured | dict(zip(LEARNED, tensors, strict=True))
        return [random_functions.function(text, named) for text in texts]

    def in_kernels(query, key, value, *tensors):
        score_mod, mask_mod = functions(tensors)
        blocks = create_block_mask(mask_mod, 2, heads, rows, keys, "cpu", block_size)
        given = {"score_mod": score_mod, "block_mask": blocks, **options}
        return sdpa.attention(query, key, value, return_lse=True, **given)

    return leaves, in_kernels, lambda *all: by_formula(*all[:3], *functions(all[3:]), **options)


def results(attend, leaves, grad_out, grad_lse):
    out, lse = attend(*leaves)
    upstream = grad_out.to(out.dtype), grad_lse.to(lse.dtype)
    return out, lse, *torch.autograd.grad((out, lse), leaves, upstream, materialize_grads=True)


@pytest.mark.parametrize("seed", seeds(32, 600))
def test_results_and_gradients(seed):
    rng, dtype = random.Random(-seed), DTYPES[seed % 4]
    rows, keys = rng.choice([1, 3, 15, 33, 70, 150]), rng.choice([2, 17, 100, 290])
    leaves, in_kernels, formula = problem(seed, dtype, rows, keys)
    upstream = randn(2, 4, rows, 8).to(dtype), randn(2, 4, rows)
    got = results(in_kernels, [leaf(each) for each in leaves], *upstream)
    want = results(formula, [leaf(each, F64) for each in leaves], *upstream)
    for name, *pair in zip(
        ("out", "lse", "query", "key", "value", *LEARNED), got, want, strict=True
    ):
        assert_close(*pair, dtype, f"{name} of {sources(seed)}")


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_when_no_captured_tensor_learns(seed):
    """Backward then keeps each score's slope, and does not run the function a second time."""
    leaves, in_kernels, formula = problem(seed, F32, [4, 40][seed % 2], 150)
    inputs, fixed = leaves[:3], leaves[3:]
    upstream = randn(*inputs[0].shape), randn(*inputs[0].shape[:3])
    got = results(lambda *qkv: in_kernels(*qkv, *fixed), [*map(leaf, inputs)], *upstream)
    exact = [leaf(each, F64) for each in leaves]
    for pair in zip(got, results(formula, exact, *upstream), strict=False):
        assert_close(*pair, F32, sources(seed)[0])


@pytest.mark.parametrize("seed", seeds(6, 100))
def test_gradcheck(seed):
    leaves, in_kernels, _ = problem(seed, F64, [2, 18][seed % 2], 19, heads=2, dim=3)

    def finite(*tensors):
        out, lse = in_kernels(*tensors)
        return out, lse.clamp(min=-1e3)

    assert torch.autograd.gradcheck(finite, [leaf(each) for each in leaves], fast_mode=True)
