"""What callers may do with PyTorch's function, beyond getting its numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import sdpa
from tests.support import oracle
from tests.support.compare import assert_close, leaf
from tests.support.spying import (
    FORWARD,
    assert_same_function,
    names,
    operator_calls,
    qkv,
)


def routed(*arguments, **options):
    with sdpa.activate():
        return F.scaled_dot_product_attention(*arguments, **options)


@pytest.fixture(params=[sdpa.scaled_dot_product_attention, routed])
def attend(request):
    with sdpa.backend("cpu"):
        yield request.param


@pytest.mark.parametrize("lead", [(3,), (2, 2, 3)])
@pytest.mark.parametrize("options", [{}, {"attn_mask": torch.zeros(3, 7, 9)}, {"dropout_p": 0.1}])
def test_an_output_that_is_not_4d_has_pytorchs_strides(attend, lead, options):
    inputs = [t.transpose(-2, -3).contiguous().transpose(-2, -3) for t in qkv(lead=lead)]
    want = F.scaled_dot_product_attention(*inputs, **options)
    assert attend(*inputs, **options).stride() == want.stride()


def test_an_output_that_is_not_4d_may_be_changed_in_place(attend):
    query, key, value = map(leaf, qkv(lead=(3,)))
    got, want = (
        torch.autograd.grad(out.square().sum(), query)[0]
        for out in (
            attend(query, key, value).add_(query),
            F.scaled_dot_product_attention(query, key, value) + query,
        )
    )
    assert_close(got, want)


def test_training_with_a_mask_from_inference_mode(attend):
    with torch.inference_mode():
        mask = torch.ones(2, 1, 7, 9, dtype=torch.bool).tril()
    query, key, value = map(leaf, qkv())
    got, want = (
        torch.autograd.grad(function(query, key, value, mask).square().sum(), key)[0]
        for function in (attend, F.scaled_dot_product_attention)
    )
    assert_close(got, want)


def test_dropout_given_as_a_tensor(attend):
    assert not attend(*qkv(), dropout_p=torch.tensor(1.0)).any()


def test_symbolic_trace():
    traced = torch.fx.symbolic_trace(
        lambda q, k, v: sdpa.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    )
    inputs = qkv()
    assert_close(
        traced(*inputs), F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3)
    )


def test_overlapping_activations_last_until_both_have_ended():
    def is_routed():
        with operator_calls() as calls:
            F.scaled_dot_product_attention(*qkv())
        return FORWARD in names(calls)

    first = sdpa.activate()
    first.__enter__()
    with sdpa.activate():
        first.__exit__()
        assert is_routed()
    assert not is_routed()


def test_a_window_too_wide_for_int64_is_unbounded():
    inputs = qkv()
    assert_close(sdpa.attention(*inputs, window=(2**63, 0)), sdpa.attention(*inputs, causal=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": causal_lower_right(7, 9)}, "got a CausalBias"),
        ({"mask": torch.zeros(7, 9).to_sparse()}, "mask must be dense"),
        ({"alibi_slopes": torch.ones(3).to_sparse()}, "alibi_slopes must be dense"),
        ({"scale": 10**400}, "scale must fit a float"),
        ({"is_causal": True}, "options must be among mask, causal, .* got is_causal"),
    ],
)
def test_what_is_not_taken_says_so_before_any_kernel(options, message):
    with pytest.raises(RuntimeError, match=message):
        sdpa.explain(*qkv(), **options)


def test_any_tensor_from_inference_mode_can_be_saved(on_cpu):
    with torch.inference_mode():
        _, key, value = qkv()
        options = {
            "mask": torch.randn(7, 9),
            "sinks": torch.randn(3),
            "alibi_slopes": torch.rand(1, 3),
        }
    copies = {name: tensor.clone() for name, tensor in options.items()}
    assert_same_function(
        lambda query: sdpa.attention(query, key, value, **options),
        lambda query: oracle.attention(query, key.clone(), value.clone(), **copies),
        qkv()[:1],
    )


def test_enabling_grad_inside_inference_mode_records_nothing(attend):
    inputs = [leaf(tensor) for tensor in qkv()]
    with torch.inference_mode(), torch.enable_grad():
        out = attend(*inputs)
    assert not out.requires_grad
    assert_close(out, oracle.attention(*inputs))
