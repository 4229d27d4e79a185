"""The decode kernels, forward and backward, with keys read in place and with keys packed."""

import math

import pytest
import torch

from tests.support.compare import DTYPES, F32, accumulation_dtype, assert_close, randn
from tests.support.inputs import LAYOUTS, qkv
from tests.support.operators import assert_matches, formula, forward, forward_and_backward, named

pytestmark = pytest.mark.usefixtures("isa")

# Rows, and heads for each key head. The first two are always read in place, and the last two
# always packed. From 16 rows on, only long heads are decoded.
GROUPS = [(1, 1), (3, 2), (1, 19), (5, 7), (19, 1), (31, 1), (15, 4), (23, 3)]
each_group = pytest.mark.parametrize(("rows", "group"), GROUPS)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@each_group
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 32), (20, 7), (136, 264)])
def test_every_option(rows, group, dtype, dim, value_dim):
    heads, wide = 2 * group, accumulation_dtype(dtype)
    inputs = qkv(rows, 300, dim, dtype, batch=2, heads=heads, kv_heads=2, value_dim=value_dim)
    tensors = named(
        inputs, mask=randn(2, heads, rows, 300, dtype=dtype), sinks=randn(heads, dtype=wide)
    )
    options = {"softcap": 3.0, "alibi_slopes": torch.rand(1, heads, dtype=wide) / 50}
    window = {"window_left": 270, "window_right": 1, "bottom_right": True}
    got = forward_and_backward(
        **tensors, **options, **window, needs_mask_grad=True, for_backward=True
    )
    assert_matches(got, formula(**options, window=(270, 1), align="bottom_right"), **tensors)


@each_group
@pytest.mark.parametrize("shape", [(1, 1, 1, 70), (2, 1, 0, 1), (1, 0, 1, 1), (1, 0, 0, 70)])
def test_the_gradient_of_a_broadcast_mask(rows, group, shape):
    """A zero in `shape` stands for the full size."""
    shape = [size or full for size, full in zip(shape, (2, 2 * group, rows, 70), strict=True)]
    tensors = named(qkv(rows, 70, batch=2, heads=2 * group, kv_heads=2), mask=randn(*shape))
    assert_matches(forward_and_backward(**tensors, needs_mask_grad=True), formula(), **tensors)


@each_group
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(rows, group, layout):
    tensors = named(map(LAYOUTS[layout], qkv(rows, 150, 24, batch=2, heads=group, kv_heads=1)))
    assert_matches(forward_and_backward(**tensors), formula(), **tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 4])
def test_every_head_dim_ignores_what_follows_its_rows(rows, dtype):
    for dim in (*range(1, 34), 63, 65, 71, 129):
        tensors = named(qkv(rows, 150, dim, dtype, heads=1))
        fenced = {
            name: torch.nn.functional.pad(tensor, (0, 3), value=math.nan)[..., :dim]
            for name, tensor in tensors.items()
        }
        assert_matches(forward_and_backward(**fenced), formula(), **tensors)


@pytest.mark.parametrize("rows", [2, 70, 300])
@pytest.mark.parametrize("dtype", [F32, torch.float16], ids=str)
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_keys_outside_every_window_get_zero_gradients(rows, dtype, align):
    tensors = named(qkv(rows, 1500, dtype=dtype, heads=2, kv_heads=1))
    window = {"window_left": 9, "window_right": 0, "bottom_right": align == "bottom_right"}
    got = forward_and_backward(**tensors, **window)
    assert_matches(got, formula(window=(9, 0), align=align), **tensors)


@each_group
def test_hidden_keys_are_skipped_and_get_zero_gradients(rows, group):
    tensors = named(qkv(rows, 1100, heads=group, kv_heads=1))
    position = torch.arange(1100)
    visible = ((position >= 272) & (position < 300)) | ((position >= 800) & (position < 816))
    far = (position < 256) | (position >= 1024) | ((position >= 512) & (position < 768))
    poisoned = {n: tensors[n].masked_fill(far[:, None], math.nan) for n in ("key", "value")}
    got = forward_and_backward(**tensors | poisoned, mask=visible.view(1, 1, 1, -1))
    assert_matches(got, formula(mask=visible), **tensors)


@each_group
def test_backward_rounds_huge_scores_as_forward_does(rows, group):
    """One key has all the weight, and one bit of its score is far more than `exp` can take."""
    query, key, value = qkv(rows, 200, 136, heads=group, kv_heads=1)
    got = forward_and_backward(query * 1e6, key * 1e6, value, for_backward=True)
    assert_close(got.grad_value.sum(2), got.grad_out.sum((1, 2))[:, None], F32)


@pytest.mark.parametrize("group", [1, 8])
def test_each_sequence_of_a_packed_batch_gets_its_own_kernel(group):
    """The two kernels differ in their last bits, so equal bits show which one ran."""
    rows, keys = int32(0, 1, 41, 41, 44), int32(0, 90, 200, 230, 300)
    tensors, sinks = named(qkv(44, 300, heads=2 * group, kv_heads=2)), randn(2 * group)
    together = forward_and_backward(**tensors, sinks=sinks, cu_seqlens_q=rows, cu_seqlens_k=keys)
    same = torch.bucketize(torch.arange(44), rows, right=True)[:, None] == torch.bucketize(
        torch.arange(300), keys, right=True
    )
    assert_matches(together, formula(mask=same), **tensors, sinks=sinks)
    for index in (0, 1, 3):
        own_rows, own_keys = (slice(*ends[index : index + 2]) for ends in (rows, keys))
        key, value = tensors["key"][:, :, own_keys], tensors["value"][:, :, own_keys]
        alone = forward(tensors["query"][:, :, own_rows], key, value, sinks=sinks)
        assert torch.equal(alone.out, together.out[:, :, own_rows])
