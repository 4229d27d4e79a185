"""Routing PyTorch's own attention here, and back."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import sdpa
from tests.support import oracle
from tests.support.compare import BF16, F32, F64, assert_close, randn
from tests.support.spying import (
    BACKWARD,
    FORWARD,
    assert_same_function,
    names,
    operator_calls,
    qkv,
)


@pytest.fixture(autouse=True)
def deactivated_afterwards():
    yield
    sdpa.deactivate()


def is_routed(attend=F.scaled_dot_product_attention):
    with operator_calls() as calls:
        attend(*qkv())
    return FORWARD in names(calls)


def test_activation_is_silent_repeatable_and_undone_exactly():
    def registrations():
        operators = "scaled_dot_product_attention", "_native_multi_head_attention"
        operators += "_flash_attention_forward", "_flash_attention_backward"
        in_python = dict(torch.ops.aten.scaled_dot_product_attention.default.py_kernels)
        return in_python, [torch._C._dispatch_dump(f"aten::{name}") for name in operators]

    before = registrations()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sdpa.activate()
        sdpa.activate()
    assert is_routed()
    sdpa.deactivate()
    sdpa.deactivate()
    assert not is_routed()
    assert registrations() == before


def test_a_block_restores_what_held_before():
    with pytest.raises(KeyError), sdpa.activate():
        with sdpa.activate():
            assert is_routed()
        assert is_routed()
        raise KeyError
    assert not is_routed()


def test_routed_calls_keep_every_argument_and_gradient():
    def layer(attend, query, key, value, mask):
        return attend(query, key, value, mask, is_causal=True, scale=0.2, enable_gqa=True)

    inputs = randn(4, 7, 8), randn(2, 9, 8), randn(2, 9, 5), randn(7, 9)
    with sdpa.activate(), operator_calls() as calls:
        assert_same_function(
            partial(layer, F.scaled_dot_product_attention),
            partial(layer, oracle.scaled_dot_product_attention),
            inputs,
        )
    assert {FORWARD, BACKWARD} <= names(calls)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu", BF16)]
)
def test_routing_holds_in_every_mode(mode):
    with sdpa.activate(), mode():
        assert is_routed()


def test_routing_holds_when_compiled():
    with sdpa.activate():
        compiled = torch.compile(
            lambda *inputs: F.scaled_dot_product_attention(*inputs),
            backend="aot_eager",
            fullgraph=True,
            dynamic=True,
        )
        assert_same_function(compiled, oracle.attention, qkv())
        with operator_calls() as calls:
            assert_same_function(compiled, oracle.attention, qkv(5, 11))
    assert {FORWARD, BACKWARD} <= names(calls)


def test_falling_back_to_pytorch_does_not_recurse():
    inputs = qkv()
    want = F.scaled_dot_product_attention(*inputs)
    with sdpa.activate(), sdpa.backend("torch"):
        assert torch.equal(F.scaled_dot_product_attention(*inputs), want)
        assert torch.equal(sdpa.scaled_dot_product_attention(*inputs), want)


def test_routed_calls_work_under_torch_func():
    def loss(attend, x):
        return attend(x, x, x).sin().sum()

    x = randn(1, 2, 3, 4)
    for transform in (torch.func.grad, torch.func.jacfwd):
        with sdpa.activate():
            got = transform(partial(loss, F.scaled_dot_product_attention))(x)
        assert_close(got, transform(partial(loss, oracle.attention))(x), x.dtype)


@pytest.mark.parametrize(
    ("backends", "set_priority", "is_ours"),
    [
        ([SDPBackend.MATH], False, False),
        ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], True, False),
        ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], False, True),
        ([SDPBackend.FLASH_ATTENTION], True, True),
    ],
)
def test_sdpa_kernel_counts_us_as_flash_attention(backends, set_priority, is_ours):
    inputs = qkv()
    with sdpa_kernel(backends, set_priority=set_priority):
        stock = F.scaled_dot_product_attention(*inputs)
        want = sdpa.scaled_dot_product_attention(*inputs) if is_ours else stock
        with sdpa.activate():
            assert is_routed() == is_ours
            assert torch.equal(F.scaled_dot_product_attention(*inputs), want)


@pytest.mark.parametrize(
    ("bias", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_a_causal_bias_is_routed_with_its_alignment(bias, align):
    with sdpa.activate(), operator_calls() as calls:
        assert_same_function(
            partial(F.scaled_dot_product_attention, attn_mask=bias(7, 9)),
            partial(oracle.attention, causal=True, align=align),
            qkv(7, 9),
        )
    assert {FORWARD, BACKWARD} <= names(calls)


@pytest.mark.skipif(not hasattr(attention, "restore_flash_attention_impl"), reason="torch 2.10")
@pytest.mark.parametrize(
    "undo", [sdpa.deactivate, lambda: attention.restore_flash_attention_impl()]
)
def test_pytorchs_own_switch(undo):
    assert "sdpa" in attention.list_flash_attention_impls() and not is_routed()
    attention.activate_flash_attention_impl("sdpa")
    assert attention.current_flash_attention_impl() == "sdpa" and is_routed()
    undo()
    assert attention.current_flash_attention_impl() is None and not is_routed()


def test_cuda_calls_are_routed():
    """Fake tensors dispatch as CUDA tensors do. Only our checks word this error so."""
    with FakeTensorMode():
        query, key = (torch.empty(1, 2, 8, dim, device="cuda") for dim in (16, 32))
        with sdpa.activate(), pytest.raises(RuntimeError, match="must have the same last dim"):
            F.scaled_dot_product_attention(query, key, key)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_varlen_backward_uses_the_backend_of_forward(backend, dtype):
    starts = torch.tensor([0, 9], dtype=torch.int32)

    def forced(*inputs):
        with sdpa.backend(backend):
            return varlen.varlen_attn(*inputs, starts, starts, 9, 9)

    def exact(*inputs):
        return oracle.attention(*[tensor.transpose(0, 1) for tensor in inputs]).transpose(0, 1)

    with sdpa.activate(), operator_calls() as calls:
        assert_same_function(forced, exact, list(randn(3, 9, 2, 8, dtype=dtype)))
    assert (BACKWARD in names(calls)) == (FORWARD in names(calls)) == (backend == "cpu")
