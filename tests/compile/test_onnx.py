"""`torch.onnx.export`: ONNX Runtime gives the kernels' results, from standard operators alone."""

import random

import pytest
import torch
from torch.export import Dim

import sdpa
from sdpa import flash_attn
from sdpa.flex_attention import create_block_mask, flex_attention
from sdpa.integrations.transformers import register
from tests.support import every_function, tiny_models
from tests.support.compare import F16, assert_close, randn
from tests.support.every_function import FUNCTIONS, LENGTHS, inputs
from tests.support.inputs import qkv
from tests.support.sequence_oracle import int32, scatter_to_pages

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
slow = pytest.mark.slow


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def exported(function, tensors, free_dims=None):
    program = torch.onnx.export(
        Function(function).eval(),
        tuple(each.clone() for each in tensors),
        dynamic_shapes=free_dims and (tuple(free_dims),),
        dynamo=True,
        verbose=False,
    )
    assert {node.domain for node in program.model.graph} == {""}
    return program


def assert_agrees(program, function, tensors):
    want = function(*[each.clone() for each in tensors])
    wants = [want] if isinstance(want, torch.Tensor) else want
    for got, want in zip(program(*tensors), wants, strict=False):
        assert_close(got, want)


@pytest.mark.parametrize(
    "function",
    [f if f is every_function.attention else pytest.param(f, marks=slow) for f in FUNCTIONS],
)
def test_every_function_at_every_length(function):
    def using_all(*tensors):  # The exporter drops an input that nothing reads.
        return function(*tensors) + 0 * sum(each.sum() for each in tensors)

    rows, keys = Dim("rows", min=2), Dim("keys", min=3)
    free_dims = {1: rows}, {1: keys}, {1: keys}, {0: rows, 1: keys}
    program = exported(using_all, inputs(*LENGTHS[0]), free_dims)
    for lengths in LENGTHS[1:3]:
        assert_agrees(program, using_all, inputs(*lengths))


def test_offsets_are_inputs_and_rows_may_see_nothing():
    def attend(q, k, cu_q, cu_k):
        options = {"causal": True, "return_attn_probs": True}
        return flash_attn.flash_attn_varlen_func(q, k, k, cu_q, cu_k, 20, 20, **options)[:2]

    q, k = randn(20, 4, 8), randn(19, 2, 8)
    program = exported(attend, (q, k, int32([0, 5, 9, 20]), int32([0, 7, 12, 19])))
    assert_agrees(program, attend, (q, k, int32([0, 0, 14, 18]), int32([0, 3, 4, 19])))


@slow
@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("byte", [torch.int8, None], ids=str)
def test_a_paged_decode_step_with_rotary(byte, is_latent):
    def step(q, k, pool, table, lengths, angles):
        (keys, k_scales), (values, v_scales) = (
            sdpa.quantize(each, byte) if byte else (each.clone(), None) for each in (pool, -pool)
        )
        values, v_scales = (keys[..., 4:], k_scales) if is_latent else (values, v_scales)
        return flash_attn.flash_attn_with_kvcache(
            *(q, keys, values, k, k[..., 4 * is_latent :], angles.cos(), angles.sin(), lengths),
            block_table=table,
            window_size=(20, 0),
            k_scales=k_scales,
            v_scales=v_scales,
        )

    (pool,), table = scatter_to_pages(random.Random(0), [randn(2, 48, 2, 8)], [range(48)] * 2, 16)
    fixed = randn(2, 1, 4, 8), randn(2, 1, 2, 8), pool.nan_to_num(), table
    program = exported(step, (*fixed, int32([3, 40]), randn(48, 2)))
    assert_agrees(program, step, (*fixed, int32([47, 16]), randn(48, 2)))


@slow
def test_score_functions_and_block_masks():
    blocks = create_block_mask(lambda b, h, row, key: row >= key + 2, None, None, 20, 30, "cpu", 16)

    def attend(query, key, value, bias):
        return flex_attention(query, key, value, lambda s, b, h, i, j: s + bias[j - i], blocks)

    program = exported(attend, (*qkv(20, 30), randn(30)))
    assert_agrees(program, attend, (*qkv(20, 30), randn(30)))


@slow
def test_float16_with_the_heads_merged_by_a_view():
    def attend(x):
        x = x.transpose(1, 2)
        return sdpa.attention(x, x, x, causal=True).transpose(1, 2).view(2, 9, -1)

    x = randn(2, 9, 4, 8, dtype=F16)
    assert_agrees(exported(attend, [x]), attend, [x])


@slow
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_fused_attention_model(kind):
    register()
    model = tiny_models.tiny(kind).requires_grad_(False)

    def logits(tokens, real):
        return model(tokens, real, use_cache=False).logits * real[..., None]

    length = Dim("length", min=2, max=100)
    wrapper = Function(logits)
    wrapper.model = model
    program = exported(wrapper, tiny_models.batch().values(), [{1: length}] * 2)
    assert_agrees(program, logits, list(tiny_models.batch("left", 21).values()))


@slow
def test_the_callers_exported_program_keeps_our_operator():
    tensors = qkv(5, 7)
    program = torch.export.export(Function(sdpa.attention), tensors)
    assert_agrees(torch.onnx.export(program, verbose=False), sdpa.attention, tensors)
    assert torch.ops.sdpa.attention_forward.default in [node.target for node in program.graph.nodes]


@slow
def test_pytorchs_function_while_activated():
    attend, tensors = torch.nn.functional.scaled_dot_product_attention, qkv(5, 7)
    with sdpa.activate():
        assert_agrees(exported(attend, tensors), attend, tensors)
