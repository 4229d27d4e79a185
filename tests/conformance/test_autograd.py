"""Gradients against finite differences, and each backend under PyTorch's other machinery."""

import pytest
import torch

import sdpa
from tests.support import oracle
from tests.support.compare import BF16, F32, F64, assert_close, leaf, randn
from tests.support.conformance.checks import QKV, as_pytorch_call, check, check_drop_in
from tests.support.inputs import LAYOUTS

VARIANTS = {
    "basic": {},
    "causal": {"causal": True},
    "window": {"window": (3, 1), "align": "top_left"},
    "softcap": {"softcap": 0.8},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.1], dtype=F64)},
    "dropout": {"dropout_p": 0.3},
}
VARIANTS["all"] = {name: value for options in VARIANTS.values() for name, value in options.items()}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("dtype", [F64])
def test_gradcheck(backend, variant, rows, dtype):
    options = {name: backend.place(value) for name, value in VARIANTS[variant].items()}
    inputs = (
        *backend.qkv(rows, 5, 2, dtype, kv_heads=1),
        randn(rows, 5, dtype=F64),
        randn(2, dtype=F64),
    )
    inputs = [leaf(backend.place(t)) for t in inputs]
    backend.require(*inputs[:3], mask=inputs[3], sinks=inputs[4], **options)
    generator = torch.default_generator if backend.device == "cpu" else torch.cuda

    def attend(query, key, value, mask, sinks):
        generator.manual_seed(0)  # Every evaluation must drop the same weights.
        return sdpa.attention(query, key, value, mask=mask, sinks=sinks, return_lse=True, **options)

    assert torch.autograd.gradcheck(attend, inputs, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("name", [*QKV, "mask", "sinks"])
def test_gradient_of_one_argument_alone(backend, name):
    check(backend, *backend.qkv(40, 50), mask=randn(40, 50), sinks=randn(2), wrt=(name,))


def test_gradient_through_the_lse_alone(backend):
    query, key, value = backend.qkv(40, 50)

    def grad_query(attention, query, *rest):
        return torch.autograd.grad(attention(query, *rest, return_lse=True)[1].sum(), query)[0]

    ours = [leaf(backend.place(t)) for t in (query, key, value)]
    backend.require(*ours, return_lse=True)
    got = grad_query(sdpa.attention, *ours)
    assert_close(got, grad_query(oracle.attention, leaf(query, F64), key, value))


def test_gradient_penalty(backend):
    def second_gradients(attention, inputs):
        loss = attention(*inputs, causal=True, softcap=3.0).cos().sum()
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    inputs = backend.qkv(12, 17, 8, F32, kv_heads=1)
    ours = [leaf(backend.place(t)) for t in inputs]
    backend.require(*ours, causal=True, softcap=3.0)
    wants = second_gradients(oracle.attention, [leaf(t, F64) for t in inputs])
    for got, want in zip(second_gradients(sdpa.attention, ours), wants, strict=True):
        assert_close(got, want)


def test_autocast_takes_a_float32_mask(backend):
    *inputs, mask = map(backend.place, (*backend.qkv(20, 30, dtype=F32), randn(20, 30)))
    backend.require(*(t.to(BF16) for t in inputs), mask=mask)
    with torch.autocast(backend.device, dtype=BF16):
        out = sdpa.scaled_dot_product_attention(*inputs, mask)
    assert out.dtype == BF16
    assert_close(out, oracle.attention(*inputs, mask=mask))


def test_tracing_predicts_the_real_strides(backend):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=False)
    def traced(query, key, value):
        out = sdpa.scaled_dot_product_attention(query, key, value, is_causal=True)
        return out, out.stride()

    def compiled(query, key, value, **options):
        out, predicted = traced(query, key, value)
        assert predicted == as_pytorch_call(query, key, value, **options).stride()
        return out

    torch.compiler.reset()
    query, key, value = backend.qkv(21, 21, batch=2, heads=3)
    query, value = LAYOUTS["length_before_heads"](query), LAYOUTS["length_first"](value)
    check(backend, query, key, value, causal=True, align="top_left", call=compiled)


def test_inputs_are_left_as_they_were(backend):
    inputs = *backend.qkv(40, 50), randn(40, 50)
    copies = [t.clone() for t in inputs]
    check_drop_in(backend, *inputs, dropout_p=0.2, wrt=(*QKV, "mask"))
    assert all(map(torch.equal, inputs, copies))
