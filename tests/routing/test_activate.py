"""Routing PyTorch's own attention here, and back."""

import subprocess
import sys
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


NEVER_ACTIVATED = """
import warnings, torch, sdpa
from torch.fx.experimental.proxy_tensor import make_fx
from tests.support.spying import FORWARD, names, operator_calls, qkv

attend = lambda *inputs: torch.nn.functional.scaled_dot_product_attention(*inputs)
layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
fused, unfused, tokens = qkv(), qkv(lead=(3,)), torch.randn(2, 100, 16)

def behaviour():
    with torch.inference_mode(), operator_calls() as calls:
        results = [each.tolist() for each in (attend(*fused), attend(*unfused), layer(tokens))]
        return results, make_fx(attend)(*fused).code, calls

behaviour()  # The tracer sets itself up.
before = behaviour()
with warnings.catch_warnings():
    warnings.simplefilter("error")
    sdpa.activate()
    sdpa.activate()
assert FORWARD in names(behaviour()[2])
sdpa.deactivate()
sdpa.deactivate()
assert behaviour() == before
"""


def test_activation_is_silent_repeatable_and_undone_exactly(request):
    subprocess.run([sys.executable, "-c", NEVER_ACTIVATED], cwd=request.config.rootpath, check=True)


SWITCHING = """
import sys, threading, torch, sdpa
from concurrent.futures import ThreadPoolExecutor
from torch.utils.checkpoint import checkpoint

sys.setswitchinterval(1e-5)
attend = torch.nn.functional.scaled_dot_product_attention
layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
x, tokens = torch.randn(1, 2, 64, 16), torch.randn(1, 100, 16)

def trained(run):
    y = x.clone().requires_grad_()
    run(attend, y, y, y).sum().backward()
    return y.grad

programs = [
    lambda: attend(x, x, x),
    lambda: layer(tokens),
    lambda: trained(lambda f, *inputs: f(*inputs)),
    lambda: trained(lambda f, *inputs: checkpoint(f, *inputs, use_reentrant=False)),
]
def repeat(program, want):
    for _ in range(300):
        assert torch.allclose(program(), want, atol=1e-4)

wants = [program() for program in programs]
with sdpa.activate(), ThreadPoolExecutor(4) as pool:
    calls = [pool.submit(repeat, *pair) for pair in zip(programs, wants)]
    while not all(call.done() for call in calls):
        sdpa.deactivate()
        sdpa.activate()
    [call.result() for call in calls]
"""


def test_switching_while_other_threads_attend(request):
    subprocess.run([sys.executable, "-c", SWITCHING], cwd=request.config.rootpath, check=True)


def test_pytorch_serves_what_we_refuse_unless_a_backend_is_forced():
    inputs, mask = qkv(lead=(3,)), torch.ones(7, 9).to_sparse()
    want = F.scaled_dot_product_attention(*inputs, dropout_p=-0.5)
    with sdpa.activate():
        assert torch.equal(F.scaled_dot_product_attention(*inputs, dropout_p=-0.5), want)
        with sdpa.backend("cpu"), pytest.raises(RuntimeError, match="mask must be dense"):
            F.scaled_dot_product_attention(*inputs, mask)


def test_varlen_backward_may_follow_the_block():
    starts = torch.tensor([0, 4, 9], dtype=torch.int32)

    def attend(*inputs):
        with sdpa.activate():
            return varlen.varlen_attn(*inputs, starts, starts, 5, 5)

    def exact(*inputs):
        same = (torch.arange(9) < 4) == (torch.arange(9)[:, None] < 4)
        return oracle.attention(*[t.transpose(0, 1) for t in inputs], mask=same).transpose(0, 1)

    assert_same_function(attend, exact, list(randn(3, 9, 2, 8)))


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
        with (
            sdpa.activate(),
            sdpa.backend("reference"),
            pytest.raises(RuntimeError, match="must have the same last dim"),
        ):
            F.scaled_dot_product_attention(query, key, key)


@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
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
