"""Direct calls of the CPU operators, and their comparison with the oracle."""

from functools import partial
from types import SimpleNamespace

import torch

import sdpa  # noqa: F401  Registers the operators.
from tests.support import oracle
from tests.support.compare import (
    F64,
    accumulation_dtype,
    assert_close,
    assert_lse_close,
    leaf,
    randn,
)

SCALE = 0.25
RESULTS = ("out", "row_max", "row_sum")
GRADIENTS = ("grad_query", "grad_key", "grad_value", "grad_mask", "grad_sinks")


def forward(query, key, value, **arguments):
    results = torch.ops.sdpa.attention_forward(query, key, value, SCALE, **arguments)
    got = SimpleNamespace(**dict(zip(RESULTS, results, strict=True)))
    got.lse = got.row_max + got.row_sum.log()
    return got


def forward_and_backward(query, key, value, *, needs_mask_grad=False, **arguments):
    """Every result of both operators, under random upstream gradients that it also returns."""
    got = forward(query, key, value, **arguments)
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        got.grad_out = randn(*got.out.shape, dtype=query.dtype)
        got.grad_lse = randn(*got.lse.shape, dtype=accumulation_dtype(query.dtype))
    saved = got.grad_out, got.grad_lse, got.out, got.row_max, got.row_sum
    grads = torch.ops.sdpa.attention_backward(
        *saved, needs_mask_grad, query, key, value, SCALE, **arguments
    )
    vars(got).update(zip(GRADIENTS, grads, strict=True))
    return got


def assert_matches(got, formula, dtype=None, **tensors):
    """Compare with `formula(**tensors)`, which gives (out, lse), and with its gradients."""
    exact = {name: leaf(tensor, F64) for name, tensor in tensors.items()}
    out, lse = formula(**exact)
    dtype = dtype or tensors["query"].dtype
    assert_close(got.out, out, dtype, "out")
    assert_lse_close(got.lse, lse, dtype)
    if hasattr(got, "grad_out"):
        upstream = got.grad_out.double(), got.grad_lse.double()
        grads = torch.autograd.grad((out, lse), list(exact.values()), upstream)
        for name, want in zip(exact, grads, strict=True):
            assert_close(getattr(got, f"grad_{name}"), want, dtype, f"grad_{name}")


def assert_identical(got, want):
    for name, tensor in vars(want).items():
        assert torch.equal(getattr(got, name), tensor), f"{name} differs"


def formula(**options):
    """The oracle with the operators' defaults."""
    defaults = {"scale": SCALE, "align": "top_left", "return_lse": True}
    return partial(oracle.attention, **defaults | options)


def named(inputs, **others):
    return dict(zip(("query", "key", "value"), inputs, strict=True), **others)
