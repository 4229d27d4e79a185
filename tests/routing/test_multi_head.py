"""The inference fast path of PyTorch's attention modules, under `activate()`."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa
from tests.support.compare import BF16, F32, F64, assert_close, randn
from tests.support.spying import FORWARD, names, operator_calls

BATCH, LENGTH, WIDTH, HEADS = 3, 100, 32, 4
PADDING = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [61], [1]])
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
PER_HEAD = (torch.arange(BATCH * HEADS * LENGTH**2) % 7 == 3).view(-1, LENGTH, LENGTH)


def randomised(module, dtype=F32):
    for parameter in module.parameters():  # The biases start at zero.
        nn.init.normal_(parameter, std=0.2)
    return module.eval().to(dtype)


def compare_with_stock(run):
    """Checks that routing keeps the results, and says whether our kernel ran."""
    with torch.inference_mode():
        want = run()
        with sdpa.activate(), operator_calls() as calls:
            got = run()
    assert "aten::_native_multi_head_attention" in names(calls)
    assert got.stride() == want.stride() and got.dtype == want.dtype
    assert_close(got, want)
    return FORWARD in names(calls)


def self_attention(length=LENGTH, dtype=F32, **options):
    module = randomised(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True), dtype)
    tokens = randn(BATCH, length, WIDTH, dtype=dtype)
    return lambda: module(tokens, tokens, tokens, **options)


@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"key_padding_mask": PADDING},
        {"attn_mask": CAUSAL},
        {"attn_mask": PER_HEAD},
        {"attn_mask": CAUSAL, "key_padding_mask": PADDING},
    ],
)
def test_multi_head_attention(masks, dtype):
    run = self_attention(dtype=dtype, need_weights=False, **masks)
    assert compare_with_stock(lambda: run()[0])
    with sdpa.activate(), torch.no_grad():
        assert run()[1] is None


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [{}, {"src_key_padding_mask": PADDING, "src_mask": CAUSAL}])
def test_encoder_layer(masks, norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True, norm_first=norm_first)
    tokens = randn(BATCH, LENGTH, WIDTH)
    randomised(layer)
    assert compare_with_stock(lambda: layer(tokens, **masks))


def test_an_encoder_that_nests_its_padded_input():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True)
    encoder, tokens = randomised(nn.TransformerEncoder(layer, 2)), randn(BATCH, LENGTH, WIDTH)
    assert compare_with_stock(lambda: encoder(tokens, src_key_padding_mask=PADDING))
    with torch.no_grad(), sdpa.activate():
        assert not encoder(tokens, src_key_padding_mask=PADDING)[PADDING].any()


def test_a_layer_with_no_tangent_inside_a_dual_level():
    run = self_attention(need_weights=False)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        want = run()[0]
        with sdpa.activate(), operator_calls() as calls:
            assert_close(run()[0], want)
    assert FORWARD in names(calls)


def test_pytorch_keeps_calls_that_want_weights():
    run = self_attention(need_weights=True)
    assert not compare_with_stock(lambda: run()[1])


def test_pytorch_keeps_small_calls():
    run = self_attention(4, need_weights=False)
    assert not compare_with_stock(lambda: run()[0])


def test_sdpa_kernel_holds():
    run = self_attention(need_weights=False)
    with sdpa_kernel(SDPBackend.MATH):
        assert not compare_with_stock(lambda: run()[0])


def test_a_bad_mask_still_raises():
    run = self_attention(need_weights=False, key_padding_mask=PADDING[:, 1:])
    with torch.no_grad(), sdpa.activate(), pytest.raises(RuntimeError, match=r"[Mm]ask"):
        run()


@pytest.mark.parametrize("length", [4, LENGTH])
@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
@pytest.mark.parametrize("which", ["shared", "per head", "padding", "both"])
def test_a_float_mask_is_added_as_in_training(which, dtype, length):
    """PyTorch's inference path hides every key whose bias is not zero."""
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, dropout=0.0, batch_first=True)
    tokens, layer = randn(BATCH, length, WIDTH, dtype=dtype), randomised(layer, dtype)
    shapes = {
        "shared": {"src_mask": (length, length)},
        "per head": {"src_mask": (BATCH * HEADS, length, length)},
        "padding": {"src_key_padding_mask": (BATCH, length)},
        "both": {"src_mask": (length, length), "src_key_padding_mask": (BATCH, length)},
    }
    masks = {name: randn(*shape, dtype=dtype) * 3 for name, shape in shapes[which].items()}
    want = layer.train()(tokens, **masks)
    with torch.no_grad(), sdpa.activate(), operator_calls() as calls:
        assert_close(layer.eval()(tokens, **masks), want)
    assert {"aten::_native_multi_head_attention", FORWARD} <= names(calls)


def test_pytorch_keeps_small_calls_whose_mask_only_hides():
    run = self_attention(4, need_weights=False, attn_mask=CAUSAL[:4, :4])
    assert not compare_with_stock(lambda: run()[0])
