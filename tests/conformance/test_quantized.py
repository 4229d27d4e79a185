"""8-bit keys and values against the oracle on their dequantised selves, and freed pages."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdpa
from tests.support import oracle
from tests.support.compare import F32, assert_close, assert_lse_close, randn
from tests.support.conformance.checks import next_dropout_keep
from tests.support.conformance.problems import problems
from tests.support.conformance.sequences import KEY_LAYOUTS, check_batch, lay_out
from tests.support.quantized import BYTES, each_byte, quantized_with_holes, uneven, widened


def check_quantized(backend, byte, query, key, value, **options):
    # Each keeps its tensor's strides.
    (key_bytes, key_scales), (value_bytes, value_scales) = (
        sdpa.quantize(uneven(each), byte) for each in (key, value)
    )
    stored = [
        torch.empty_like(model, dtype=byte).copy_(each)
        for model, each in ((key, key_bytes), (value, value_bytes))
    ]
    given = dict(zip(("key", "value"), stored, strict=True), query=query, **options)
    given |= {"key_scales": key_scales, "value_scales": value_scales, "return_lse": True}
    placed = {name: backend.place(each) for name, each in given.items()}
    backend.require(**placed)
    if options.get("dropout_p"):
        shape = (*query.shape[:-1], key.size(-2))
        options["keep"] = next_dropout_keep(backend, shape, options["dropout_p"])
    out, lse = sdpa.attention(**placed)
    exact = widened(key_bytes, key_scales), widened(value_bytes, value_scales)
    want_out, want_lse = oracle.attention(query, *exact, **options | {"return_lse": True})
    assert out.dtype == query.dtype
    assert_close(out, want_out)
    assert_lse_close(lse, want_lse, query.dtype)


@pytest.mark.parametrize("is_decode", [False, True], ids=["prefill", "decode"])
def test_random_problems(backend, is_decode):
    if backend.name == "cuda":
        pytest.skip("takes no 8-bit keys")
    limits = {"rows": st.integers(1, 15), "keys": st.integers(1, 5 * backend.max_length)}

    @settings(max_examples=math.ceil(backend.share * settings.default.max_examples))
    @given(problems(backend, **limits if is_decode else {}), st.sampled_from(BYTES))
    def check_one(problem, byte):
        arguments = problem.arguments()
        del arguments["grad_out"], arguments["wrt"]
        check_quantized(backend, byte, **arguments)

    check_one()


@each_byte
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("dtype", [F32])
def test_every_byte_is_read_exactly(backend, byte, rows, dtype):
    value = torch.arange(256, dtype=torch.uint8).view(byte).view(1, 1, 1, 256)
    query, key, one = torch.zeros(1, 1, rows, 16), torch.zeros(1, 1, 1, 16).to(byte), torch.ones(())
    inputs = [backend.place(each) for each in (query, key, value)]
    scales = dict.fromkeys(("key_scales", "value_scales"), backend.place(one))
    backend.require(*inputs, **scales)
    got = sdpa.attention(*inputs, **scales).cpu()
    torch.testing.assert_close(got, value.float().expand_as(got), rtol=0, atol=0, equal_nan=True)


@each_byte
@pytest.mark.parametrize("layout", KEY_LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_sequences_with_nan_in_unused_slots(backend, byte, layout, seed):
    rng = random.Random(seed)
    keys = [rng.randint(0, 2 * backend.max_length) for _ in range(3)]
    rows = [rng.choice([1, 3, 40]) for _ in keys] if "packed" in layout else [1, 4, 40][seed]
    batch = lay_out(rng, rows, keys, layout, backend.dtypes[seed % len(backend.dtypes)], page=24)
    for name in ("key", "value"):
        stored = quantized_with_holes(batch.arguments[name], byte)
        batch.arguments |= dict(zip((name, f"{name}_scales"), stored, strict=True))
    exact = [widened(*sdpa.quantize(x, byte)) for x in (batch.dense_key, batch.dense_value)]
    batch.dense_key, batch.dense_value = exact
    check_batch(backend, batch, backward=False, window_right=0, bottom_right=True)


@each_byte
@pytest.mark.parametrize(("heads", "rows"), [(4, 1), (64, 1), (2, 40)])
def test_values_that_are_a_view_of_the_keys(backend, byte, heads, rows):
    query = randn(1, heads, rows, 96, dtype=backend.dtypes[0])
    latent, scales = sdpa.quantize(uneven(randn(1, 1, 150, 96)), byte)
    placed, own = backend.place(latent), backend.place(scales)
    given = backend.place(query), placed, placed[..., :64]
    backend.require(*given, key_scales=own, value_scales=own)
    exact = widened(latent, scales)
    want = oracle.attention(query, exact, exact[..., :64])
    assert_close(sdpa.attention(*given, key_scales=own, value_scales=own), want)


@pytest.mark.parametrize("junk", [-1, 2**31 - 1, 0])
@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("diagonal", [0, -50])
def test_pages_outside_every_window_may_hold_anything(backend, junk, rows, diagonal):
    batch = lay_out(random.Random(1), rows, [190, 163], "paged", backend.dtypes[0], page=8)
    table, starts, ends = (batch.arguments[x] for x in ("block_table", "key_starts", "key_ends"))
    first, end = (ends + diagonal - rows - 21).maximum(starts), ends + diagonal + 2
    columns = torch.arange(table.shape[1]) * 8
    is_freed = (columns + 8 <= first[:, None]) | (columns >= end[:, None])
    assert is_freed.sum() > 15
    for name in ("key", "value"):
        pages = batch.arguments[name]
        batch.arguments[name] = torch.cat([torch.full_like(pages[:1], math.nan), pages])
    batch.arguments["block_table"] = (table + 1).masked_fill(is_freed, junk)
    window = {"window_left": 21, "window_right": 2, "bottom_right": True, "diagonal": diagonal}
    check_batch(backend, batch, **window)
