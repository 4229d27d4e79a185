"""Masks, and above all the skipping of the tiles that they hide."""

import itertools
import math

import pytest
import torch

from tests.support.compare import BF16, F16, F32, F64, assert_close, randn
from tests.support.conformance.checks import QKV, check, check_drop_in
from tests.support.inputs import HIDINGS, as_mask, band, qkv


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("hiding", ["bool", "-inf"])
@pytest.mark.parametrize("rows", [4, 100])
def test_rows_that_see_nothing_are_exactly_zero(backend, dtype, hiding, rows):
    visible = torch.rand(3, 1, rows, 90) < 0.5
    visible[0, :, [0, rows - 1]] = False
    visible[1, :, 32:64] = False
    visible[2] = False
    mask = as_mask(visible, hiding, dtype)
    got = check(backend, *qkv(rows, 90, dtype=dtype, batch=3), mask=mask, return_lse=True)
    empty = ~visible.any(-1).expand(3, 2, rows)
    assert (got.lse[empty] == -math.inf).all()
    for part in (got.out[empty], got.grad_query[empty], got.grad_key[2], got.grad_value[2]):
        assert not part.any()


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
@pytest.mark.parametrize(("rows", "padded"), [(3, 1), (150, 1), (150, 32), (150, 70), (150, 150)])
def test_rows_wholly_at_finfo_min_average_every_value(backend, dtype, rows, padded):
    visible = band(rows, 200, rows, 0)
    visible[:, :padded] = False
    mask = as_mask(visible, "finfo.min", dtype)
    query, key, value = qkv(rows, 200, dtype=dtype)
    got = check(backend, query, key, value, mask=mask, wrt=(*QKV, "mask"), return_lse=True)
    assert_close(got.out[:, :, 0], value.double().mean(-2))


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (20, 3)}])
@pytest.mark.parametrize("rows", [5, 200])
def test_finfo_min_counts_when_the_unmasked_keys_are_out_of_reach(backend, options, rows):
    # The mask alone shows every row a key, but only beyond the row's diagonal.
    mask = as_mask(torch.arange(200) >= 199, "finfo.min")
    check(backend, *qkv(rows, 200), mask=mask, align="top_left", **options)


@pytest.mark.parametrize("rows", [5, 70])
def test_finfo_min_outranks_minus_infinity(backend, rows):
    mask = torch.full((rows, 300), -math.inf)
    mask[:, 130:200] = torch.finfo(F32).min
    mask[0, 0] = 0
    check_drop_in(backend, *qkv(rows, 300), mask)


@pytest.mark.parametrize("rows", [5, 70])
def test_the_least_negative_of_two_huge_fills_wins(backend, rows):
    mask = torch.full((rows, 300), torch.finfo(F32).min)
    mask[:, 130:200] /= 2
    check_drop_in(backend, *qkv(rows, 300), mask)


@pytest.mark.parametrize(
    ("dtype", "fill", "size"),
    [
        (F32, -1e4, 400),
        (F32, -1e9, 1e5),
        (F16, -65504, 1000),
        (BF16, -1e4, 400),
        (F64, -1e30, 1e16),
    ],
)
@pytest.mark.parametrize("rows", [3, 100])
def test_a_huge_score_overcomes_a_finite_mask(backend, dtype, fill, size, rows):
    query, key, value = qkv(rows, 400, dtype=dtype, batch=2)
    value = backend.exactly_multiplied(value)
    query[..., 0], key[..., 0], query[:, :, 1] = 0, 0, 0
    query[:, :, 1, 0], key[1, 1, 333, 0] = size, size  # In the last head alone.
    mask = as_mask(torch.arange(400) < 48, fill, dtype)
    got = check_drop_in(backend, query, key, value, mask, wrt=("value",))
    assert torch.equal(got.out[1, 1, 1], value[1, 1, 333])


@pytest.mark.parametrize("rows", [3, 100])
def test_very_low_unmasked_scores_lose_to_a_finite_mask(backend, rows):
    query, key, value = qkv(rows, 400, dtype=F64)
    query[..., 0], key[..., 0] = 400, 0
    key[:, :, :48, 0] = -400
    mask = as_mask(torch.arange(400) < 48, -1e4, F64)
    check_drop_in(backend, query, key, value, mask, wrt=("value",))


@pytest.mark.parametrize(("slope", "unmasked"), [(100.0, 0), (-100.0, 399)])
@pytest.mark.parametrize("rows", [3, 100])
def test_alibi_overcomes_a_finite_mask(backend, slope, unmasked, rows):
    mask = as_mask(torch.arange(400) == unmasked, -1e4, F64)
    slopes = torch.tensor([0.01, slope], dtype=F64)
    check(backend, *qkv(rows, 400, dtype=F64), mask=mask, alibi_slopes=slopes, wrt=("value",))


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize("causal", [False, True])
def test_band_whose_first_tiles_are_hidden(backend, hiding, causal):
    mask = as_mask(band(420, 420, 5, 9), hiding)
    check_drop_in(backend, *qkv(420, 420, 8, heads=1), mask, causal=causal)


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize("odd_one_is_visible", [False, True])
def test_one_odd_element_at_each_corner_of_a_tile(backend, hiding, odd_one_is_visible):
    corners = list(itertools.product((31, 32, 63, 64, 69), (15, 16, 63, 64, 127, 128, 134)))
    visible = torch.full((len(corners), 1, 70, 135), not odd_one_is_visible)
    visible[..., 0] = True
    for entry, (row, key) in enumerate(corners):
        visible[entry, 0, row, key] = odd_one_is_visible
    inputs = qkv(70, 135, 8, batch=len(corners), heads=1)
    check_drop_in(backend, *inputs, as_mask(visible, hiding))


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize("rows", [4, 40])
def test_islands_of_visible_keys_in_a_long_range(backend, hiding, rows):
    visible = torch.zeros(rows, 2200, dtype=torch.bool)
    visible[:, 1000:1050] = visible[1:, 2047:2049] = visible[-1, -1] = True
    check_drop_in(backend, *qkv(rows, 2200, heads=1), as_mask(visible, hiding))


@pytest.mark.parametrize("hiding", HIDINGS)
def test_packed_documents_that_differ_by_head(backend, hiding):
    document = (torch.rand(2, 4, 190) < 0.02).cumsum(-1)
    mask = as_mask(document[..., None] == document[..., None, :], hiding)
    check_drop_in(backend, *qkv(190, 190, batch=2, heads=4, kv_heads=2), mask)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize(
    "shape", list(itertools.product((2, 1), (4, 1), (None, 1), (140, 1))), ids=str
)
def test_mask_gradient_under_every_broadcast(backend, rows, shape):
    mask = randn(*(size or rows for size in shape))
    inputs = qkv(rows, 140, batch=2, heads=4, kv_heads=2)
    # Through the LSE, a mask that is constant along the keys has a gradient too.
    check(backend, *inputs, mask=mask, causal=True, return_lse=True, wrt=(*QKV, "mask"))


@pytest.mark.parametrize("shape", [(50,), (40, 50), (2, 1, 50)], ids=str)
def test_mask_of_lower_rank(backend, shape):
    check_drop_in(backend, *qkv(40, 50, batch=3), randn(*shape), wrt=(*QKV, "mask"))


def test_expanded_mask_has_a_gradient_for_every_element(backend):
    mask = randn(1, 1, 1, 50).expand(3, 2, 40, 50)
    check_drop_in(backend, *qkv(40, 50, batch=3), mask, wrt=("mask",))


@pytest.mark.parametrize("hiding", ["-inf", "finfo.min"])
def test_learned_bias_gradient_is_zero_where_hidden_and_not_where_the_bias_is(backend, hiding):
    visible = band(200, 200, 200, 0)
    got = check_drop_in(backend, *qkv(200, 200), as_mask(visible, hiding), wrt=("mask",))
    assert not got.grad_mask[~visible].any()
    assert got.grad_mask[1:][visible[1:]].all()


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize(("rows", "keys"), [(3, 400), (200, 330), (330, 100)])
@pytest.mark.parametrize("window", [(0, 0), (37, 5), (150, None)], ids=str)
@pytest.mark.parametrize("varies", ["1101", "0110", "1010", "1100", "0111", "1011"])
def test_window_under_every_shape_of_mask(backend, hiding, rows, keys, window, varies):
    full = 2, 2, rows, keys
    shape = [size if flag == "1" else 1 for size, flag in zip(full, varies, strict=True)]
    # Runs of hidden, mixed and visible scores, so that cells of every kind occur.
    runs = torch.randint(-1, 4, (*shape[:2], shape[2] // 40 + 1, shape[3] // 40 + 1)) / 2
    density = runs.repeat_interleave(40, 2).repeat_interleave(40, 3)[..., : shape[2], : shape[3]]
    mask = as_mask(torch.rand(shape) < density, hiding)
    inputs = qkv(rows, keys, 8, batch=2)
    wrt = QKV if hiding == "bool" else (*QKV, "mask")
    check(backend, *inputs, mask=mask, window=window, return_lse=True, wrt=wrt)
    check(backend, *inputs, mask=mask.expand(full), window=window, wrt=())
