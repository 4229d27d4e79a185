"""Against float64, the error is at most twice that of PyTorch, fused or unfused."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_attention

import sdpa
from tests.support import machine, oracle
from tests.support.compare import BF16, F16, F32, F64, leaf, randn
from tests.support.conformance.accuracy import errors_beside_unfused
from tests.support.conformance.backend import Backend
from tests.support.inputs import qkv

LABELS = ("out", "dQ", "dK", "dV")


def peaked(dtype):
    query, key, value = qkv(200, 300, 64, dtype)
    return (query * 6, key, value), {}


def offset_values(dtype):
    query, key, value = qkv(100, 1500, 32, dtype)
    return (query, key, value + 3), {}


# Each gives query, key and value, and the options of PyTorch's signature.
WORKLOADS = {
    "basic": lambda dtype: (qkv(200, 330, 64, dtype), {}),
    "causal": lambda dtype: (qkv(300, 300, 80, dtype), {"is_causal": True}),
    "peaked": peaked,
    "many_keys": offset_values,
    "many_rows": lambda dtype: (qkv(1500, 70, 32, dtype), {}),
    "grouped": lambda dtype: (qkv(130, 130, 128, dtype, heads=4, kv_heads=1), {"enable_gqa": True}),
    "bias": lambda dtype: (qkv(150, 200, 64, dtype), {"attn_mask": randn(150, 200, dtype=dtype)}),
}


def out_and_gradients(attention, inputs, grad_out, options, dtype=None):
    leaves = [leaf(tensor, dtype) for tensor in inputs]
    out = attention(*leaves, **options)
    return out, *torch.autograd.grad(out, leaves, grad_out.to(out.dtype))


def assert_within_twice(ours, torchs, exact, label):
    """In the mean square, over all elements and over the worst few. The worst one alone is luck."""
    errors = [(result.double() - exact).detach().abs().flatten() for result in (ours, torchs)]
    for count in (len(errors[0]), 16):
        our_error, torchs_error = (float(error.topk(count).values.norm()) for error in errors)
        assert our_error <= 2 * torchs_error, (
            f"{label}: {our_error / torchs_error:.2f} times PyTorch's error over the worst {count}"
        )


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_output_and_gradients(workload, dtype, isa):
    inputs, options = WORKLOADS[workload](dtype)
    arguments = inputs, randn(*inputs[0].shape, dtype=dtype), options
    exact = out_and_gradients(oracle.scaled_dot_product_attention, *arguments, F64)
    torchs = out_and_gradients(torch_attention, *arguments)
    with sdpa.backend("cpu"):
        ours = out_and_gradients(sdpa.scaled_dot_product_attention, *arguments)
    for results in zip(ours, torchs, exact, LABELS, strict=True):
        assert_within_twice(*results)


# What PyTorch's fused attention lacks, or would draw differently.
OPTIONS = {
    "window": {"window": (40, 7)},
    "softcap": {"softcap": 2.0},
    "alibi": {"causal": True, "alibi_slopes": torch.tensor([0.25, 0.004])},
    "sinks": {"causal": True, "sinks": torch.tensor([4.0, -1.0])},
    "dropout": {"dropout_p": 0.1},
}
OPTIONS["all"] = {name: value for each in OPTIONS.values() for name, value in each.items()}


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("value_mean", [0, 3])
@pytest.mark.parametrize("options", OPTIONS)
def test_options_against_the_unfused_formula(options, value_mean, dtype, isa):
    query, key, value = qkv(200, 330, 64, dtype)
    inputs, grad_out = (query, key, value + value_mean), randn(*query.shape, dtype=dtype)
    backend = Backend(isa, "cpu", complete=True)
    with backend.forced():
        errors = errors_beside_unfused(backend, inputs, grad_out, **OPTIONS[options])
    for label, ours, unfused in errors:
        assert_within_twice(ours, unfused, 0, label)


@pytest.mark.parametrize("rows", [3, 31, 70])
@pytest.mark.parametrize("dim", [24, 64, 200])
def test_a_lone_key_gives_the_query_no_gradient(rows, dim, isa):
    """dP and delta must cancel exactly, so both must be summed in the same order."""
    query, key, value = map(leaf, qkv(rows, 1, dim))
    with sdpa.backend("cpu"):
        out = sdpa.attention(query, key, value)
    assert not torch.autograd.grad(out, query, torch.randn_like(out))[0].any()


def test_values_with_a_large_mean_leave_a_margin(isa):
    """Few keys share a row's weight, so the error of dP decides. Summed in one go, it gives 1.5."""
    backend, ratios = Backend(isa, "cpu", complete=True), []
    for _ in range(8):
        query, key, value = qkv(200, 330, 64, F32)
        inputs, grad_out = (query, key, value + 3), randn(*query.shape)
        with backend.forced():
            errors = errors_beside_unfused(backend, inputs, grad_out, **OPTIONS["alibi"])
        ratios += [ours.norm() / theirs.norm() for name, ours, theirs in errors if name == "dK"]
    assert sum(ratios) / len(ratios) < 1.25


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize(("keys", "value_mean"), [(3000, 0), (32_768, 3)])
def test_decode(keys, value_mean, dtype, isa):
    """On one thread, where no split shortens the sums."""
    query, key, value = qkv(1, keys, 32, dtype, heads=4, kv_heads=1)
    inputs = query, key, value + value_mean
    with sdpa.backend("cpu"), machine.threads(1):
        ours = sdpa.scaled_dot_product_attention(*inputs, enable_gqa=True)
    exact = oracle.scaled_dot_product_attention(*inputs)
    assert_within_twice(ours, torch_attention(*inputs, enable_gqa=True), exact, "out")


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a type wider than float64")
def test_float64_against_extended_precision(isa):
    inputs, grad_out = qkv(120, 200, 64, F64, heads=1), randn(1, 1, 120, 64, dtype=F64)
    query, key, value, upstream = (
        t[0, 0].numpy().astype(np.longdouble) for t in (*inputs, grad_out)
    )
    weights = np.exp(query @ key.T / 8)
    weights /= weights.sum(1, keepdims=True)
    out = weights @ value
    grad_scores = weights * (upstream @ value.T - (out * upstream).sum(1, keepdims=True)) / 8
    exact = out, grad_scores @ key, grad_scores.T @ query, weights.T @ upstream

    torchs = out_and_gradients(torch_attention, inputs, grad_out, {})
    with sdpa.backend("cpu"):
        ours = out_and_gradients(sdpa.scaled_dot_product_attention, inputs, grad_out, {})
    for *results, want, label in zip(ours, torchs, exact, LABELS, strict=True):
        errors = ((result.detach().numpy() - want).astype(float) for result in results)
        assert_within_twice(*map(torch.from_numpy, errors), 0, label)
