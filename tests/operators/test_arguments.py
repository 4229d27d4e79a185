"""Operator arguments that the Python API sets only for shards, caches and partial results."""

import math

import pytest
import torch

from tests.support import oracle
from tests.support.compare import BF16, DTYPES, F16, F32, accumulation_dtype, randn
from tests.support.inputs import LAYOUTS, qkv
from tests.support.operators import assert_matches, formula, forward, forward_and_backward, named

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("diagonal", [-(2**40), -75, -1, 13, 64, 500])
@pytest.mark.parametrize("bottom_right", [False, True])
@pytest.mark.parametrize("rows", [3, 100])
def test_diagonal_moves_the_window_and_alibi(diagonal, bottom_right, rows):
    tensors, slopes = named(qkv(rows, 140)), torch.tensor([[0.1, 0.01]])
    shared = {"diagonal": diagonal, "alibi_slopes": slopes}
    got = forward_and_backward(
        **tensors, window_left=70, window_right=0, bottom_right=bottom_right, **shared
    )
    align = "bottom_right" if bottom_right else "top_left"
    assert_matches(got, formula(window=(70, 0), align=align, **shared), **tensors)


@pytest.mark.parametrize("seed", [0, -3, 0x123456789ABCDEF])
@pytest.mark.parametrize(
    "offsets", [(0, 0, 0, 0), (3, 5, 70, 13), (2**32 + 1, 7, 2**32 - 2, 2**34 + 6)]
)
@pytest.mark.parametrize("rows", [3, 70])
def test_offsets_place_dropout_in_a_larger_problem(seed, offsets, rows):
    tensors = named(qkv(rows, 140, batch=2, kv_heads=1))
    names = ("batch_offset", "head_offset", "row_offset", "key_offset")
    arguments = dict(zip(names, offsets, strict=True))
    got = forward_and_backward(**tensors, dropout_p=0.4, seed=torch.tensor(seed), **arguments)
    keep = oracle.dropout_keep(seed, (2, 2, rows, 140), 0.4, offsets)
    assert_matches(got, formula(dropout_p=0.4, keep=keep), **tensors)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("rows", [3, 70])
def test_wide_results_are_not_rounded(dtype, rows):
    tensors = named(qkv(rows, 140, dtype=dtype, kv_heads=1))
    got = forward_and_backward(**tensors, wide_results=True)
    assert {t.dtype for t in (got.out, got.grad_query, got.grad_key, got.grad_value)} == {F32}
    assert_matches(got, formula(), F32, **tensors)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("rows", [3, 70])
def test_training_rounds_the_same_results_that_it_gives_wide(dtype, rows):
    tensors = named(qkv(rows, 140, dtype=dtype, kv_heads=1))
    wide = forward_and_backward(**tensors, wide_results=True, for_backward=True)
    narrow = forward_and_backward(**tensors, for_backward=True)
    assert {t.dtype for t in (wide.out, wide.grad_query, wide.grad_key, wide.grad_value)} == {F32}
    assert_matches(wide, formula(), **tensors)
    assert torch.equal(wide.lse, narrow.lse)
    assert torch.equal(wide.out.to(dtype), narrow.out)
    assert torch.equal(wide.grad_value.to(dtype), narrow.grad_value)


@pytest.mark.parametrize("num_splits", [1, 2, 3, 7, 64, 5000])
@pytest.mark.parametrize("keys", [1, 100, 1500])
def test_any_number_of_splits_gives_the_same_answer(num_splits, keys):
    tensors = named(qkv(2, keys, batch=2, heads=4, kv_heads=2), sinks=randn(4))
    mask = (torch.arange(keys) >= keys // 2).repeat(2, 1, 2, 1)  # Early splits see nothing.
    mask[1, 0, 0] = False
    got = forward(**tensors, mask=mask, num_splits=num_splits)
    assert_matches(got, formula(mask=mask), **tensors)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rows", [2, 70])
def test_key_ranges_in_forward_and_backward(causal, rows):
    ranges = [(0, 200), (37, 171), (64, 65), (90, 90), (190, 200)]
    tensors = named(qkv(rows, 200, batch=len(ranges), kv_heads=1))
    starts, ends = torch.tensor(ranges, dtype=torch.int32).T
    unused = (torch.arange(200) < starts[:, None]) | (torch.arange(200) >= ends[:, None])
    for name in ("key", "value"):
        tensors[name][unused[:, None]] = math.nan
    keep = oracle.dropout_keep(9, (len(ranges), 2, rows, 200), 0.25)

    def each_sequence_alone(query, key, value):
        attend = formula(causal=causal, align="bottom_right", dropout_p=0.25)
        parts = [
            attend(query[s], key[s, :, a:b], value[s, :, a:b], keep=keep[s, ..., : b - a])
            for s, (a, b) in enumerate(ranges)
        ]
        return map(torch.stack, zip(*parts, strict=True))

    got = forward_and_backward(
        **tensors,
        key_starts=starts,
        key_ends=ends,
        bottom_right=True,
        window_right=0 if causal else -1,
        dropout_p=0.25,
        seed=torch.tensor(9),
    )
    assert_matches(got, each_sequence_alone, **tensors)


@pytest.mark.parametrize("rows", [3, 40])
def test_row_statistics_of_empty_and_finfo_min_rows(rows):
    mask = torch.zeros(1, 1, rows, 50)
    mask[..., 0, :], mask[..., 1, :] = -math.inf, torch.finfo(F32).min
    got = forward(*qkv(rows, 50, heads=1), mask=mask)
    assert got.row_max[0, 0, :2].tolist() == [-math.inf, torch.finfo(F32).min]
    assert got.row_sum[0, 0, :2].tolist() == [0, 50]


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_memory_order_of_results(dtype):
    layouts = ("length_before_heads", "length_first", "contiguous")
    inputs = qkv(10, 12, dtype=dtype, batch=2, heads=3)
    query, key, value = (LAYOUTS[name](t) for name, t in zip(layouts, inputs, strict=True))
    got = forward_and_backward(query, key, value)
    likes = (got.out, query), (got.grad_query, query), (got.grad_key, key), (got.grad_value, value)
    for result, like in likes:
        assert (result.dtype, result.stride()) == (dtype, like.stride())
    for result in (got.row_max, got.row_sum, got.grad_mask, got.grad_sinks):
        assert result.dtype == accumulation_dtype(dtype) and result.is_contiguous()
    assert got.grad_mask.shape == got.grad_sinks.shape == (0,)


@pytest.mark.parametrize("rows", [2, 40])
def test_offsets_beyond_32_bits(rows):
    # Only the pages that hold the two batch entries are ever touched.
    stride = 2**31 + 64
    storage = torch.empty(stride + rows * 16, dtype=BF16)
    spread = storage.as_strided((2, 1, rows, 16), (stride, 0, 16, 1))
    spread.copy_(randn(2, 1, rows, 16))
    tensors = named([spread] * 3)
    assert_matches(forward_and_backward(**tensors), formula(), **tensors)
