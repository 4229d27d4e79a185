"""Tangents and second derivatives against the oracle, over shapes, strides, dtypes and options."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdpa
from sdpa._core.problem import Problem
from sdpa._dispatch.plan import attend
from tests.support import oracle
from tests.support.compare import BF16, F16, F32, F64, accumulation_dtype, assert_close, randn
from tests.support.conformance.checks import QKV, next_dropout_keep
from tests.support.conformance.problems import problems
from tests.support.conformance.sequences import HEADS, lay_out, oracle_options
from tests.support.derivatives import SECOND, assert_same_derivative, derive, formula_calls

# What each backend must fuse.
FUSED = {"cpu": ("r", "f", *SECOND), "triton": ("f",)}


def check_derivative(backend, modes, wrt, **arguments):
    placed = {name: backend.place(value) for name, value in arguments.items()}
    backend.require(**placed)
    exact = dict(arguments)
    if arguments.get("dropout_p"):
        shape = (*arguments["query"].shape[:-1], arguments["key"].size(-2))
        exact["keep"] = next_dropout_keep(backend, shape, arguments["dropout_p"])

    def by_position(attention, fixed):
        def function(*inputs):
            results = attention(**fixed | dict(zip(wrt, inputs, strict=True)))
            return results if isinstance(results, tuple) else (results,)

        return function

    def expected(*inputs):
        out, *lse = by_position(oracle.attention, exact)(*inputs)
        # Autograd rounds the derivative of the output's gradient to the output's dtype, between
        # the two steps. No kernel can avoid that, and a sum that cancels shows it.
        return out.to(dtype) if modes in ("rr", "rf") else out, *lse

    ours, dtype = by_position(sdpa.attention, placed), arguments["query"].dtype
    inputs = [arguments[name] for name in wrt]
    with formula_calls() as formula:
        assert_same_derivative(ours, expected, modes, inputs, backend.place, dtype)
    assert not (formula.called and modes in FUSED.get(backend.name, ()))


@pytest.mark.parametrize("modes", ["r", "f", *SECOND])
def test_random_problems(backend, modes):
    @settings(max_examples=math.ceil(backend.share * settings.default.max_examples / 4))
    @given(problems(backend), st.randoms(use_true_random=False))
    def check_one(problem, rng):
        arguments = problem.arguments()
        del arguments["grad_out"]
        names = arguments.pop("wrt") + ["alibi_slopes"] * bool(problem.alibi)
        others = [name for name in names[1:] if rng.random() < 0.75]
        check_derivative(backend, modes, ["query", *others], **arguments)

    check_one()


@pytest.mark.parametrize("name", ["key", "value", "mask", "sinks", "alibi_slopes"])
@pytest.mark.parametrize("modes", ["f", "rf"])
def test_by_one_argument_alone(backend, name, modes):
    arguments = dict(zip(QKV, backend.qkv(70, 150), strict=True), softcap=2.0, return_lse=True)
    # A mask of zeros is never read again, but its tangent must be.
    arguments |= {
        "mask": torch.zeros(70, 150),
        "sinks": randn(2),
        "alibi_slopes": torch.rand(2) / 9,
    }
    check_derivative(backend, modes, [name], **arguments)


@pytest.mark.parametrize("modes", ["rr", "rf"])
def test_a_second_derivative_by_sinks_that_cancels(backend, modes):
    """To 0.03, where other seeds give up to 10."""
    query, key, value, _ = (randn(2, 1, length, 31, dtype=BF16) for length in (257, 7, 7, 257))
    arguments = {"query": query, "key": key, "value": value, "sinks": randn(1) + 1}
    check_derivative(backend, modes, list(arguments), **arguments, causal=True, dropout_p=0.5)


@pytest.mark.parametrize("layout", ["packed", "trimmed"])
@pytest.mark.parametrize("modes", ["r", "f", *SECOND, "ff"])
def test_sequences(backend, layout, modes):
    dtype = backend.dtypes[0]
    rows, keys = ([70, 0, 3, 9] if layout == "packed" else 5), [90, 5, 40, 0]
    batch = lay_out(random.Random(0), rows, keys, layout, dtype)
    wide = accumulation_dtype(dtype)
    options = {"window_left": 30, "window_right": 2, "bottom_right": True, "softcap": 4.0}
    options |= {"dropout_p": 0.2, "seed": torch.tensor([5]), "row_offset": 3, "key_offset": 11}
    tensors = {name: batch.arguments[name].nan_to_num(0.5) for name in QKV}
    tensors |= {
        "sinks": randn(HEADS, dtype=wide),
        "alibi_slopes": torch.rand(4, HEADS).to(wide) / 9,
    }

    def ours(*inputs):
        fixed = {name: backend.place(x) for name, x in (batch.arguments | options).items()}
        with backend.may_decline():
            return attend(Problem(**fixed | dict(zip(tensors, inputs, strict=True))))[:1]

    def exact(query, key, value, sinks, slopes):
        out = query * 0
        for index, ((b, own), (e, seen)) in enumerate(zip(batch.rows, batch.keys, strict=True)):
            shape = HEADS, own.stop - own.start, seen.stop - seen.start
            given = options | {"sinks": sinks, "alibi_slopes": slopes, "seed": 5}
            parts = query[b, :, own], key[e, :, seen], value[e, :, seen]
            out[b, :, own] = oracle.attention(*parts, **oracle_options(given, index, shape))
        return (out,)

    assert_same_derivative(ours, exact, modes, list(tensors.values()), backend.place)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", [F32])
def test_a_tangent_survives_huge_scores(backend, rows, dtype):
    """One last bit of such a score is worth many powers of e, and forward's kernel may differ."""
    query, key, value = backend.qkv(rows, 50, 64, dtype)
    query, key = query * 3e4, key * 3e4
    placed = [backend.place(each) for each in (query, key, value)]
    backend.require(*placed)
    (got,) = derive(lambda v: (sdpa.attention(*placed[:2], v),), "f")(placed[2])
    (want,) = derive(lambda v: (oracle.attention(query, key, v),), "f")(value.to(F64))
    assert_close(got, want)


def test_the_tangent_of_a_hidden_bias_may_be_infinite(backend):
    if backend.name not in FUSED:
        pytest.skip("the formula multiplies it by zero")
    inputs, gate = backend.qkv(40, 50), (torch.rand(40, 50) - 0.3).clamp(min=0)
    placed = list(map(backend.place, inputs))
    (got,) = derive(lambda x: (sdpa.attention(*placed, mask=x.log()),), "f")(backend.place(gate))

    def exact(x):
        bias = x.masked_fill(x == 0, 1).log().masked_fill(x == 0, -math.inf)
        return (oracle.attention(*inputs, mask=bias),)

    assert_close(got, derive(exact, "f")(gate.double())[0], inputs[0].dtype)


@pytest.mark.parametrize("modes", SECOND)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_tangent_that_all_values_share_cancels(backend, modes, dtype):
    """Its part of the output's tangent is large, and must not be rounded before it cancels."""
    query, key, value = backend.qkv(40, 90, 32, dtype)
    backend.require(*map(backend.place, (query, key, value)))

    def shifted(attention, key, value):
        return lambda query, shift: (attention(query, key, value + 256 * shift),)

    inputs = query, torch.zeros(32, dtype=dtype)
    ours = shifted(sdpa.attention, backend.place(key), backend.place(value))
    got = derive(ours, modes)(*map(backend.place, inputs))[0]
    want = derive(shifted(oracle.attention, key, value), modes)(*[x.double() for x in inputs])[0]
    assert_close(got, want)
