"""Padding, rank folding, broadcasting and autocast, which happen above the operators."""

from functools import partial

import pytest
import torch

import sdpa
from sdpa._backends.cpu import CPU, CpuBackend
from sdpa._dispatch.ranking import BACKENDS
from tests.support import oracle
from tests.support.compare import BF16, F16, F32, F64, assert_close, assert_lse_close, leaf, randn
from tests.support.spying import FORWARD, assert_same_function, operator_calls, qkv


@pytest.fixture
def by_32(monkeypatch):
    """Forces a backend that takes only a few multiples of 32."""
    limited = CpuBackend("by_32", CPU.operators)
    limited.head_dims = (32, 64, 96)
    monkeypatch.setitem(BACKENDS, "by_32", limited)
    with sdpa.backend("by_32"):
        yield limited


def token_major(dim, value_dim):
    return [randn(2, 7, 3, size).transpose(1, 2) for size in (dim, dim, value_dim)]


def dims_the_kernel_sees(*inputs):
    with operator_calls() as calls:
        sdpa.attention(*inputs)
    (shapes,) = [shapes for name, shapes in calls if name == FORWARD]
    return [shape[-1] for shape in shapes[:3]]


@pytest.mark.parametrize("dim, value_dim", [(1, 1), (40, 40), (32, 5), (70, 32), (64, 64)])
def test_padding_changes_no_value_and_no_layout(by_32, dim, value_dim):
    inputs = token_major(dim, value_dim)
    assert_same_function(
        partial(sdpa.attention, causal=True), partial(oracle.attention, causal=True), inputs
    )
    out, lse = sdpa.attention(*inputs, return_lse=True)
    assert out.transpose(1, 2).is_contiguous()
    assert_lse_close(lse, oracle.attention(*inputs, return_lse=True)[1])


def test_padding_goes_to_the_next_declared_dim(by_32):
    assert dims_the_kernel_sees(*token_major(33, 5)) == [64, 64, 32]
    by_32.equal_head_dims = True
    assert dims_the_kernel_sees(*token_major(33, 5)) == [64, 64, 64]
    with pytest.raises(RuntimeError, match="head dims up to 96, got 97"):
        sdpa.attention(*token_major(97, 8))


def test_padding_compiles(by_32):
    compiled = torch.compile(sdpa.attention, backend="aot_eager", fullgraph=True)
    assert_same_function(compiled, oracle.attention, token_major(20, 40))


def test_the_cpu_kernel_gets_no_padding(on_cpu):
    assert dims_the_kernel_sees(*token_major(33, 5)) == [33, 33, 5]


@pytest.mark.parametrize("backend", ["cpu", "torch", "reference"])
@pytest.mark.parametrize(
    "leads",
    [
        ((), (), (), ()),
        ((4,), (2,), (1,), (4,)),
        ((2, 1), (2, 3), (1, 3), (2, 1)),
        ((2, 3), (), (3,), (3,)),
        ((1, 2), (1, 2), (3, 2), ()),
        ((2, 3, 4), (2, 1, 2), (3, 2), (3, 1)),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (1, 1, 4)),
        ((0, 3, 2), (1, 3, 2), (1, 1, 2), ()),
    ],
)
def test_leading_dimensions_broadcast(backend, leads):
    sizes = (5, 8), (6, 8), (6, 4), (5, 6)
    inputs = [randn(*lead, *size) for lead, size in zip(leads, sizes, strict=True)]
    with sdpa.backend(backend):
        assert_same_function(
            lambda q, k, v, mask: sdpa.attention(q, k, v, mask=mask),
            lambda q, k, v, mask: oracle.attention(q, k, v, mask=mask),
            inputs,
        )


@pytest.mark.parametrize("lead", [(3,), (2, 3), (2, 2, 3)])
def test_lse_and_per_head_options_at_any_rank(on_cpu, lead):
    inputs = qkv(lead=lead)
    options = {"sinks": randn(3, dtype=BF16), "alibi_slopes": torch.rand(3, dtype=F64)}
    got = sdpa.attention(*inputs, **options, return_lse=True)
    want = oracle.attention(*inputs, **options, return_lse=True)
    assert_close(got[0], want[0])
    assert_lse_close(got[1], want[1])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_autocast_rounds_the_inputs_but_not_the_mask(backend, dtype):
    query, key, value = map(leaf, qkv())
    mask = randn(7, 9) + 300
    with sdpa.backend(backend):
        with torch.autocast("cpu", dtype=dtype):
            out = sdpa.attention(query, key.to(dtype), value, mask=mask)
        by_hand = sdpa.attention(query.to(dtype), key.to(dtype), value.to(dtype), mask=mask)
    assert out.dtype == dtype and torch.equal(out, by_hand)
    assert torch.autograd.grad(out.sum(), query)[0].dtype == F32


def test_autocast_leaves_float64_alone(on_cpu):
    with torch.autocast("cpu", dtype=BF16):
        assert sdpa.attention(*qkv(dtype=F64)).dtype == F64
