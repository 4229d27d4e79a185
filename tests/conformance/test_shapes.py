"""Sizes on and off the tile grid, memory layouts, ranks and head groups."""

import pytest
import torch

import sdpa
from tests.support.compare import BF16, DTYPES, F16, F32, randn
from tests.support.conformance.checks import QKV, check, check_drop_in
from tests.support.inputs import LAYOUTS


@pytest.mark.parametrize("rows", [1, 8, 9, 31, 32, 33, 64, 65, 97, 129])
@pytest.mark.parametrize("lengths", [(1, 64, 129), (15, 65, 128), (17, 127, 257)], ids=str)
def test_lengths_around_tile_edges(backend, rows, lengths):
    for keys in lengths:
        inputs = backend.qkv(rows, keys, heads=1)
        check(backend, *inputs)
        check(backend, *inputs, causal=True)


@pytest.mark.parametrize(("rows", "keys"), [(1, 50), (50, 1), (6, 520), (520, 6), (140, 71)])
def test_is_causal_starts_at_the_top_left(backend, rows, keys):
    query, key, value = backend.qkv(rows, keys, 11, value_dim=6)
    got = check_drop_in(backend, query, key, value, causal=True)
    torch.testing.assert_close(got.out[:, :, 0], value[:, :, 0])


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(
    "window", [(0, 0), (63, 0), (64, 1), (None, 17), (33, None), (2**31, 2**40)], ids=str
)
def test_windows(backend, align, window):
    for rows, keys in ((3, 300), (200, 130), (130, 200)):
        check(
            backend, *backend.qkv(rows, keys, heads=1), window=window, align=align, return_lse=True
        )


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("dim", [1, 3, 8, 17, 40, 64, 72, 96, 127, 128, 192, 256, 300])
def test_head_dims(backend, dtype, dim):
    for rows in (2, 37):
        check_drop_in(backend, *backend.qkv(rows, 70, dim, dtype))


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (7, 130), (65, 1), (0, 5), (5, 0)])
@pytest.mark.parametrize("rows", [2, 37])
def test_value_dim_of_its_own(backend, dim, value_dim, rows):
    check(backend, *backend.qkv(rows, 70, dim, value_dim=value_dim), return_lse=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "group"), [(1, 1), (1, 3), (1, 8), (1, 20), (2, 4), (8, 3)])
def test_decode_over_a_long_key_range(backend, dtype, rows, group):
    inputs = backend.qkv(rows, 2100, 24, dtype, heads=group, kv_heads=1)
    options = {"alibi_slopes": torch.rand(group) / 100, "sinks": randn(group)}
    check(backend, *inputs, causal=True, return_lse=True, wrt=(), **options)


def test_decode_where_a_tile_of_stacked_heads_ends_inside_a_row(backend):
    """With 6 heads a group, that row is the first to see the keys from 64 on."""
    for rows in (4, 12):
        inputs = backend.qkv(rows, 66, 32, heads=6, kv_heads=1)
        check(backend, *inputs, causal=True, wrt=())
        if backend.name != "cuda":
            check(backend, *inputs, causal=True, wrt=(), mask=torch.ones(66, dtype=torch.bool))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "contiguous"])
@pytest.mark.parametrize("rows", [3, 35])
@pytest.mark.parametrize("with_mask", [False, True])
def test_each_argument_in_each_layout(backend, dtype, layout, rows, with_mask):
    arguments = dict(zip(QKV, backend.qkv(rows, 41, 20, dtype, batch=2, heads=3), strict=True))
    if with_mask:
        arguments["mask"] = randn(2, 3, rows, 41, dtype=dtype)
    wrt = list(arguments)
    arguments["grad_out"] = randn(2, 3, rows, 20, dtype=dtype)
    for name, tensor in arguments.items():
        check_drop_in(backend, **arguments | {name: LAYOUTS[layout](tensor)}, wrt=wrt)


@pytest.mark.parametrize("axis", range(4))
def test_each_argument_with_a_zero_stride(backend, axis):
    arguments = dict(zip(QKV, backend.qkv(35, 41, batch=2), strict=True))
    arguments["grad_out"] = torch.randn_like(arguments["query"])
    for name, tensor in arguments.items():
        check_drop_in(backend, **arguments | {name: tensor.narrow(axis, 0, 1).expand_as(tensor)})


@pytest.mark.parametrize("layout", ["contiguous", "length_before_heads", "length_first"])
def test_output_follows_the_memory_order_of_the_query(backend, layout):
    query, key, value = backend.qkv(12, 20, 32, batch=2, heads=3)
    query = LAYOUTS[layout](query)
    assert check_drop_in(backend, query, key, value).out.stride() == query.stride()


@pytest.mark.parametrize(
    "leading",
    [
        ((), (), ()),
        ((4,), (4,), (4,)),
        ((3, 2, 2), (3, 1, 2), (3, 1, 2)),
        ((2, 1, 3, 2), (1, 2, 3, 2), (2,)),
        ((4, 3), (1, 3), (1, 3)),
        ((1, 3), (4, 3), (4, 3)),
        ((1, 3), (1, 3), (4, 3)),
        ((2, 3), (2, 1), (2, 1)),
        ((2, 1), (2, 3), (2, 3)),
        ((4, 3), (3,), ()),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(backend, leading):
    shapes = zip(leading, (10, 14, 14), strict=True)
    inputs = [randn(*lead, length, 8, dtype=backend.dtypes[0]) for lead, length in shapes]
    check_drop_in(backend, *inputs)
    check_drop_in(backend, *inputs, randn(10, 14), wrt=(*QKV, "mask"))


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize(
    "sizes", [(0, 3, 5, 6), (2, 0, 5, 6), (2, 3, 0, 6), (2, 3, 5, 0), (2, 3, 40, 0), (1, 1, 0, 0)]
)
def test_empty_inputs(backend, dtype, sizes):
    batch, heads, rows, keys = sizes
    inputs = backend.qkv(rows, keys, 9, dtype, batch=batch, heads=heads)
    check_drop_in(backend, *inputs)
    check(backend, *inputs, sinks=randn(heads), return_lse=True, wrt=(*QKV, "sinks"))
    check_drop_in(backend, *inputs, randn(rows, keys), causal=True, wrt=(*QKV, "mask"))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(4, 4), (1, 1), (2, 3), (12, 2), (4, 12)])
@pytest.mark.parametrize("rows", [1, 37])
def test_key_and_value_head_counts(backend, key_heads, value_heads, rows):
    query, key, value = backend.qkv(rows, 45, batch=2, heads=12)
    # Slices, so that a wrong head index finds other numbers instead of leaving the buffer.
    key, value = key[:, :key_heads], value[:, :value_heads]
    check_drop_in(backend, query, key, value, causal=True)
    check_drop_in(backend, query, key, value, randn(12, rows, 45), wrt=(*QKV, "mask"))


@pytest.mark.parametrize(("keys", "values"), [(10, 13), (13, 10)])
def test_key_and_value_lengths_must_match(backend, keys, values):
    query, key, value = map(backend.place, backend.qkv(4, 20))
    with pytest.raises(RuntimeError, match="value"):
        sdpa.scaled_dot_product_attention(query, key[:, :, :keys], value[:, :, :values])
