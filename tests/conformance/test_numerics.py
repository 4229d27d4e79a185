"""Extreme values: where online softmax and 16-bit arithmetic go wrong."""

import math

import pytest
import torch

from tests.support.compare import BF16, DTYPES, F16, F32, F64, randn
from tests.support.conformance.checks import QKV, check, check_drop_in


@pytest.mark.parametrize(("dtype", "size"), [(F32, 1e6), (BF16, 1e6), (F16, 4e3), (F64, 1e100)])
@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (3, 700), (70, 300)])
def test_huge_scores_pick_the_best_key(backend, dtype, size, rows, keys):
    query, key, value = backend.qkv(rows, keys, 32, dtype)
    value = backend.exactly_multiplied(value)
    got = check_drop_in(backend, query * size, key * size, value, wrt=())
    best = (query * size).double().matmul((key * size).double().mT).argmax(-1, keepdim=True)
    assert torch.equal(got.out, value.take_along_dim(best, -2))


@pytest.mark.parametrize("size", [1e3, 1e5])
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_backward_at_huge_scores_finds_the_weights_of_forward(backend, size, rows, dtype):
    # A score recomputed in another order is off by more than exp can bear.
    query, key, value = backend.qkv(rows, 300, 48, dtype)
    check_drop_in(backend, query * size, key * size, value, wrt=("value",))


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("direction", [1, -1])
def test_row_max_that_moves_in_every_tile(backend, rows, direction):
    query, key, value = backend.qkv(rows, 600)
    query[..., 0], key[..., 0] = 4, direction * torch.linspace(-60, 60, 600)
    check(backend, query, key, value, wrt=("key", "value"), return_lse=True)


@pytest.mark.parametrize("rows", [2, 40])
def test_scores_far_below_zero_do_not_underflow(backend, rows):
    query, key, value = backend.qkv(rows, 150)
    query[..., 0], key[..., 0] = 30, -20
    check(backend, query, key, value, wrt=("key", "value"), return_lse=True)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize(("rows", "keys"), [(4, 1), (4, 900), (70, 3), (70, 16), (70, 200)])
def test_nan_query_poisons_its_own_row_only(backend, dtype, rows, keys):
    query, key, value = backend.qkv(rows, keys, dtype=dtype, kv_heads=1)
    query[0, 1, 2, 5] = math.nan
    got = check(backend, query, key, value, wrt=(), return_lse=True)
    assert got.lse.isnan().nonzero().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("score", [math.nan, math.inf])
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("position", [0, 77, 599])
def test_one_bad_score_gives_a_nan_row(backend, score, rows, position):
    mask = torch.zeros(rows, 600)
    mask[1, position] = score
    got = check_drop_in(backend, *backend.qkv(rows, 600), mask, wrt=())
    assert got.out[:, :, 1].isnan().all()


@pytest.mark.parametrize("rows", [3, 70])
def test_nan_in_a_mask_tile_that_is_otherwise_hidden(backend, rows):
    mask = torch.zeros(rows, 300)
    mask[:, 64:] = -math.inf
    mask[1, 200] = math.nan
    check_drop_in(backend, *backend.qkv(rows, 300), mask, wrt=())


@pytest.mark.parametrize("scale", [0.0, -0.7, 1e-30])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rows", [5, 75])
def test_any_scale_leaves_hidden_keys_hidden(backend, scale, causal, rows):
    check_drop_in(backend, *backend.qkv(rows, 75), causal=causal, scale=scale)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("rows", [1, 12])
def test_sums_over_many_keys_neither_stall_nor_overflow(backend, dtype, rows):
    query, key, value = backend.qkv(rows, 80_000, 8, dtype, heads=1)
    check_drop_in(backend, query / 100, key, value + 50, wrt=())


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_key_gradients_sum_over_many_rows_without_stalling(backend, dtype):
    query, key, value = backend.qkv(10_000, 3, 8, dtype, heads=4, kv_heads=1)
    grad_out = torch.ones(1, 4, 10_000, 8, dtype=dtype)
    check_drop_in(backend, query + 1, key, value, grad_out=grad_out, wrt=("key", "value"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [2, 36])
def test_float32_mask_is_not_rounded(backend, dtype, rows):
    # In 16 bits, values near 256 are too far apart to tell these keys apart.
    mask = 256 + randn(rows, 50)
    check_drop_in(backend, *backend.qkv(rows, 50, dtype=dtype), mask, wrt=(*QKV, "mask"))


@pytest.mark.parametrize("softcap", [0.05, 1.0, 50.0, 128.0, 1e4])
@pytest.mark.parametrize("rows", [2, 40])
def test_softcap_from_saturated_to_nearly_linear(backend, softcap, rows):
    check(backend, *backend.qkv(rows, 90), softcap=softcap, scale=1.0, return_lse=True)


@pytest.mark.parametrize("sink", [-math.inf, -200.0, 200.0])
@pytest.mark.parametrize("rows", [2, 40])
def test_sinks_that_take_nothing_or_everything(backend, sink, rows):
    mask = torch.ones(rows, 90, dtype=torch.bool)
    mask[1] = False
    sinks = torch.tensor([sink, 0.0])
    check(
        backend,
        *backend.qkv(rows, 90),
        mask=mask,
        sinks=sinks,
        return_lse=True,
        wrt=(*QKV, "sinks"),
    )


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("softcap", [1e-40, 1e37, torch.finfo(F32).max, 1e39])
def test_softcap_at_the_ends_of_float32(backend, rows, softcap):
    query, key, value = backend.qkv(rows, 50)
    query[..., 0, :] = 0
    check(backend, query, key, value, wrt=("value",), softcap=softcap)
