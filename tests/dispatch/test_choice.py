"""Which backend serves a call, and what `explain` says about it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import sdpa
from tests.support import oracle
from tests.support.compare import F64, assert_close, leaf, randn
from tests.support.spying import FORWARD, assert_same_function, names, operator_calls, qkv


class Tagged(torch.Tensor):
    pass


def jagged(*lengths):
    parts = [randn(length, 2, 8) for length in lengths]
    return torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)


def test_cpu_tensors_go_to_our_kernel():
    inputs = qkv()
    with operator_calls() as explaining:
        explanation = sdpa.explain(*inputs, causal=True)
    with operator_calls() as running:
        sdpa.attention(*inputs, causal=True)
    assert explanation.backend == "cpu"
    assert explanation.reasons["torch"] == "could serve, but cpu is preferred"
    assert str(explanation).startswith("backend: cpu\n")
    assert FORWARD in names(running) - names(explaining)


def test_parameters_count_as_plain_tensors():
    assert sdpa.explain(*map(torch.nn.Parameter, qkv())).backend == "cpu"


def test_other_devices_go_to_pytorch_or_else_the_reference():
    inputs = [t.to("meta") for t in qkv()]
    explanation = sdpa.explain(*inputs)
    assert explanation.backend == "torch"
    assert explanation.reasons["cpu"] == "takes CPU tensors, got meta"
    explanation = sdpa.explain(*inputs, softcap=5.0)
    assert explanation.backend == "reference"
    assert explanation.reasons["torch"] == "cannot express softcap"
    for options in ({}, {"softcap": 5.0}):
        out = sdpa.attention(*inputs, **options)
        assert out.is_meta and out.shape == (2, 3, 7, 8)


def test_subclasses_go_to_pytorch():
    query, key, value = qkv()
    explanation = sdpa.explain(query, key.as_subclass(Tagged), value)
    assert explanation.backend == "torch"
    assert "Tagged" in explanation.reasons["cpu"]
    out = sdpa.attention(query, key.as_subclass(Tagged), value)
    assert type(out) is Tagged
    assert_close(out, oracle.attention(query, key, value))


def test_jagged_tensors_go_to_our_kernel_or_else_to_pytorch():
    tokens = jagged(3, 5)
    assert sdpa.explain(tokens, tokens, tokens).backend == "cpu"
    assert sdpa.explain(*[tokens.to("meta")] * 3).backend == "torch"


def test_strided_nested_tensors_go_to_pytorch():
    tokens = torch.nested.as_nested_tensor([randn(2, length, 8) for length in (3, 5)])
    assert sdpa.explain(tokens, tokens, tokens).backend == "torch"
    out = sdpa.scaled_dot_product_attention(tokens, tokens, tokens)
    for got, part in zip(out.unbind(), tokens.unbind(), strict=True):
        assert_close(got, oracle.attention(part, part, part))
    with pytest.raises(RuntimeError, match=r"no backend can.*cannot express softcap"):
        sdpa.attention(tokens, tokens, tokens, softcap=1.0)


@pytest.mark.parametrize(
    "bias, align", [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_a_causal_bias_stays_on_our_kernel(on_cpu, bias, align):
    inputs = qkv(7, 9)
    out = sdpa.scaled_dot_product_attention(*inputs, bias(7, 9))
    assert_close(out, oracle.attention(*inputs, causal=True, align=align))


def test_learned_slopes_get_their_gradient_from_the_kernel():
    *inputs, slopes = *qkv(), torch.rand(3)
    explanation = sdpa.explain(*inputs, alibi_slopes=leaf(slopes))
    assert (explanation.backend, explanation.derivatives["gradient"]) == ("cpu", "kernels")
    assert_same_function(
        lambda s: sdpa.attention(*inputs, alibi_slopes=s),
        lambda s: oracle.attention(*inputs, alibi_slopes=s),
        [slopes],
    )


def test_a_forced_backend_serves_or_raises():
    with sdpa.backend("torch"):
        assert sdpa.explain(*qkv()).reasons["cpu"] == "could serve, but torch is forced"
        with pytest.raises(RuntimeError, match=r"forced backend.*torch cannot express sinks"):
            sdpa.attention(*qkv(), sinks=torch.zeros(3))
    with pytest.raises(RuntimeError, match=r"must be one of cpu.*got 'tpu'"):
        sdpa.backend("tpu")


def test_forcing_nests_survives_errors_and_stays_in_its_thread():
    def chosen():
        return sdpa.explain(*qkv()).backend

    with sdpa.backend("torch"), ThreadPoolExecutor(1) as other_thread:
        with pytest.raises(KeyError), sdpa.backend("reference"):
            assert chosen() == "reference"
            raise KeyError
        assert chosen() == "torch"
        assert other_thread.submit(chosen).result() == "cpu"
    assert chosen() == "cpu"


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "align": "top_left"},
        {"causal": True, "align": "top_left", "scale": -0.5},
        {"causal": True, "mask": torch.arange(9) > 3},
        {"window": (2, 1), "mask": torch.arange(9.0)},
    ],
)
@pytest.mark.parametrize("key_heads, value_heads", [(6, 6), (2, 2), (2, 3)])
def test_pytorch_backend_translates_options(options, key_heads, value_heads):
    shapes = (6, 7), (key_heads, 9), (value_heads, 9)
    inputs = [randn(2, *shape, 8, dtype=F64) for shape in shapes]
    with sdpa.backend("torch"):
        ours, exact = partial(sdpa.attention, **options), partial(oracle.attention, **options)
        assert_same_function(ours, exact, inputs)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_output_follows_the_memory_order_of_the_query(backend):
    inputs = [randn(2, 7, 3, 8).transpose(1, 2) for _ in range(3)]
    with sdpa.backend(backend):
        out = sdpa.scaled_dot_product_attention(*inputs)
    assert out.stride() == F.scaled_dot_product_attention(*inputs).stride()
