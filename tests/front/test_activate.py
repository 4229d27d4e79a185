"""Routing PyTorch's own attention here, and back."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import sdpa
from tests import oracle
from tests.compare import BF16, assert_close, randn
from tests.front.support import (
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
    registrations = partial(torch._C._dispatch_dump, "aten::scaled_dot_product_attention")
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
