"""`sdpa.quantize`, and what `attention` asks of 8-bit keys and values."""

import math
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import sdpa
from sdpa._ops import quantize as any_device
from sdpa.flex_attention import create_block_mask
from tests.support import machine, oracle
from tests.support.cache_cases import rows_that_test_rounding
from tests.support.compare import BF16, DTYPES, assert_close, leaf, randn
from tests.support.derivatives import assert_same_derivative
from tests.support.inputs import qkv
from tests.support.quantized import bits, each_byte, uneven, widened
from tests.support.spying import peak_tensor_bytes


def stored(rows=3, keys=40, byte=torch.int8, **sizes):
    query, *others = qkv(rows, keys, 8, **sizes)
    (key, key_scales), (value, value_scales) = (sdpa.quantize(uneven(x), byte) for x in others)
    scales = {"key_scales": key_scales, "value_scales": value_scales}
    return {"query": query, "key": key, "value": value, **scales}


def exact(given):
    return [widened(given[name], given[f"{name}_scales"]) for name in ("key", "value")]


@each_byte
@pytest.mark.parametrize("shape", [(7,), (5, 33), (2, 3, 50, 64), (2, 2, 2, 3, 5), (3, 0), (0, 4)])
def test_values_are_within_half_a_step(byte, shape):
    x = uneven(randn(*shape)).requires_grad_()
    values, scales = sdpa.quantize(x, byte)
    assert (values.dtype, scales.dtype, scales.shape) == (byte, torch.float32, x.shape[:-1])
    assert not scales.requires_grad
    step = scales[..., None] if byte == torch.int8 else x.abs() / 8 + scales[..., None] / 512
    assert ((widened(values, scales) - x).abs() <= 0.5001 * step).all()
    if x.numel():
        assert (values.float().abs().amax(-1) == (127 if byte == torch.int8 else 448)).all()


@each_byte
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_device_gives_the_same_bits(byte, dtype):
    x = rows_that_test_rounding(byte, dtype)
    with machine.threads(2):
        got = sdpa.quantize(x.transpose(1, 2), byte)
    want = any_device.quantize(x.transpose(1, 2), byte)
    assert torch.equal(bits(got[0]), bits(want[0]))
    torch.testing.assert_close(got[1], want[1], rtol=0, atol=0, equal_nan=True)
    assert not bits(got[0][1, 0, :2]).any() and not got[1][1, 0, :2].any()


@each_byte
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["key", "value"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_nan_or_an_infinity_stays_visible(on_cpu, byte, bad, name, rows):
    given, x = stored(rows, byte=byte), randn(1, 2, 40, 8)
    x[0, 1, 7, 3] = bad
    given[name], given[f"{name}_scales"] = sdpa.quantize(x, byte)
    out = sdpa.attention(**given)
    assert out[0, 1].isnan().all() and out[0, 0].isfinite().all()


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (randn(3), BF16),
        (randn(3), "int8"),
        (randn(3).int(), torch.int8),
        (randn(), torch.int8),
        ([1.0], torch.int8),
    ],
)
def test_quantize_names_what_is_wrong(x, dtype):
    with pytest.raises(RuntimeError, match="x must" if dtype is torch.int8 else "dtype must"):
        sdpa.quantize(x, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_scales": None}, "key_scales must be given"),
        ({"key_scales": None, "value_scales": None}, "key_scales must be given"),
        ({"value_scales": torch.ones(1, 2, 39)}, "value_scales must be float32 and broadcast"),
        ({"value_scales": torch.ones(1, 2, 40, 1)}, "value_scales must be float32 and broadcast"),
        ({"key_scales": torch.ones(1, 2, 40).double()}, "key_scales must be float32"),
        ({"key_scales": 1.0}, "key_scales must be a tensor"),
        ({"key_scales": leaf(torch.ones(1, 2, 40))}, "have no gradient"),
        ({"value": randn(1, 2, 40, 8)}, "both int8 or both float8"),
        (dict.fromkeys(("key", "value"), randn(1, 2, 40, 8)), "both int8 or both float8"),
    ],
)
def test_attention_names_what_is_wrong(change, message):
    with pytest.raises(RuntimeError, match=message):
        sdpa.attention(**stored() | change)
    if "gradient" not in message and not isinstance(change.get("key_scales"), float):
        with pytest.raises(RuntimeError, match="must"):
            torch.ops.sdpa.attention_forward(**stored() | change, scale=1.0)


def test_no_transform_gets_a_derivative_of_the_scales(on_cpu):
    given = stored()

    def attend(scales, query=given["query"]):
        return sdpa.attention(**given | {"key_scales": scales, "query": query}).sum()

    def outer(scales):
        return func.grad(partial(attend, scales))(given["query"]).sum()

    for transform in (func.grad(outer), func.jacfwd(attend)):
        with pytest.raises(RuntimeError, match="have no gradient"):
            transform(given["key_scales"])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="have no gradient"):
        attend(forward_ad.make_dual(given["key_scales"], given["key_scales"]))


@each_byte
@pytest.mark.parametrize("modes", ["r", "f"])
def test_the_query_keeps_its_derivatives(on_cpu, byte, modes):
    given = stored(30, byte=byte)
    assert_same_derivative(
        lambda query: (sdpa.attention(**given | {"query": query}, window=(9, 0)),),
        lambda query: (oracle.attention(query, *exact(given), window=(9, 0)),),
        modes,
        [given["query"]],
    )


@pytest.mark.parametrize("shape", [(), (40,), (2, 1), (3, 1, 1, 40)])
def test_scales_broadcast_at_any_rank(on_cpu, shape):
    query, key, value = randn(3, 2, 4, 5, 8), *torch.randint(-9, 9, (2, 3, 1, 2, 40, 8)).char()
    scales = torch.rand(shape) / 4
    want = oracle.attention(query, widened(key, scales), widened(value, 2 * scales))
    assert_close(
        sdpa.attention(query, key, value, key_scales=scales, value_scales=2 * scales), want
    )


@each_byte
@pytest.mark.parametrize("rows", [2, 50])
def test_functions_autocast_and_vmap(on_cpu, byte, rows):
    given, keys = stored(rows, 300, byte), torch.arange(300)
    blocks = create_block_mask(lambda b, h, i, j: j % 7 != 0, 1, 1, rows, 300, "cpu")
    got = sdpa.attention(**given, score_mod=lambda s, *_: 2 * s, block_mask=blocks, scale=0.1)
    assert_close(
        got, oracle.attention(given["query"], *exact(given), mask=keys % 7 != 0, scale=0.2)
    )
    want = oracle.attention(given["query"], *exact(given))
    with torch.autocast("cpu", BF16):
        assert_close(sdpa.attention(**given), want, BF16)
    twice = {name: torch.stack([each, each]) for name, each in given.items()}
    assert_close(func.vmap(lambda each: sdpa.attention(**each))(twice)[1], want)


def test_faint_biases_are_weighed_against_the_scales(on_cpu):
    """The bytes alone would prove that a bias of -10,000 leaves no weight."""
    given = stored(40, 200)
    given["key_scales"][..., 100:] *= 1e7
    mask = torch.zeros(40, 200).masked_fill(torch.arange(200) >= 96, -1e4)
    want = oracle.attention(given["query"], *exact(given), mask=mask)
    assert_close(sdpa.attention(**given, mask=mask), want)


@pytest.mark.parametrize("rows", [1, 64])
def test_nothing_is_widened_whole(on_cpu, rows):
    given = stored(rows, 20_000)
    assert peak_tensor_bytes(lambda: sdpa.attention(**given)) < given["key"].numel() / 10
