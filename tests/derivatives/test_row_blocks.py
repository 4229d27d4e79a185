"""Derivatives that no kernel has: right across the edges of blocks, small, and reported."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import sdpa
from sdpa._core import tally
from sdpa.flex_attention import create_block_mask
from tests.support import oracle
from tests.support.compare import BF16, F32, F64, assert_close, leaf, randn
from tests.support.conformance.backends import BACKENDS
from tests.support.conformance.checks import next_dropout_keep
from tests.support.derivatives import SECOND, assert_same_derivative, derive, formula_calls
from tests.support.inputs import qkv
from tests.support.spying import peak_tensor_bytes

THIRD = ["".join(steps) for steps in product("rf", repeat=3)]


@pytest.fixture
def small_blocks(on_cpu):
    with mock.patch("sdpa._core.row_blocks._SCORES_ON_CPU", 1), formula_calls() as formula:
        yield
    assert formula.called


@pytest.mark.parametrize("modes", ["ff", *THIRD, pytest.param("rfrf", marks=pytest.mark.slow)])
def test_higher_derivatives(small_blocks, modes):
    options = {"window": (9, 3), "softcap": 3.0, "dropout_p": 0.2, "return_lse": True}
    inputs = [*qkv(19, 27, 4, F64, batch=2, kv_heads=1), randn(19, 27, dtype=F64)]
    inputs += [randn(2, dtype=F64), torch.rand(2, 2, dtype=F64)]
    keep = next_dropout_keep(BACKENDS[0], (2, 2, 19, 27), 0.2)

    def call(attention, query, key, value, mask, sinks, slopes):
        return attention(query, key, value, mask=mask, sinks=sinks, alibi_slopes=slopes, **options)

    exact = partial(oracle.attention, keep=keep)
    assert_same_derivative(partial(call, sdpa.attention), partial(call, exact), modes, inputs)


@pytest.mark.parametrize("shape", [(30, 12), (12, 30), (20, 1)])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_rows_that_see_nothing_and_masks_that_broadcast(small_blocks, shape, align, dtype):
    def call(attention, query, key, value, mask):
        return (attention(query, key, value, mask=mask, window=(2, 0), align=align),)

    inputs = [*qkv(*shape, 4, dtype), randn(2, 1, shape[1], dtype=dtype)]
    functions = partial(call, sdpa.attention), partial(call, oracle.attention)
    assert_same_derivative(*functions, "ff", inputs)


@pytest.mark.parametrize("modes", ["r", "f", *SECOND])
def test_score_functions_and_block_masks(small_blocks, modes):
    rows, keys = torch.arange(37)[:, None], torch.arange(41)
    blocks = create_block_mask(lambda b, h, i, j: (i // 9) >= (j // 7), 1, 1, 37, 41, "cpu", 16)

    def ours(query, key, value, table, slopes):
        def score_mod(score, b, h, i, j):
            return score + table[h, i - j + 40].sin()

        options = {"block_mask": blocks, "window": (20, 9), "alibi_slopes": slopes}
        return (sdpa.attention(query, key, value, score_mod=score_mod, **options),)

    def exact(query, key, value, table, slopes):
        bias = table[:, rows - keys + 40].sin().masked_fill(rows // 9 < keys // 7, -torch.inf)
        return (
            oracle.attention(query, key, value, mask=bias, window=(20, 9), alibi_slopes=slopes),
        )

    assert_same_derivative(ours, exact, modes, [*qkv(37, 41, 4), randn(2, 77), torch.rand(2) / 9])


def test_inside_a_checkpoint(small_blocks):
    def layer(attention, x):
        with forward_ad.dual_level():
            moving = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(attention(moving, moving, moving)).tangent.sin()

    x, ours = leaf(randn(1, 2, 20, 4)), partial(sdpa.attention, score_mod=lambda s, *_: s * 2)
    (got,) = torch.autograd.grad(checkpoint(layer, ours, x, use_reentrant=False).sum(), x)
    exact = partial(oracle.attention, scale=1.0)
    want = torch.func.grad(
        lambda x: torch.func.jvp(exact, (x,) * 3, (x.cos(),) * 3)[1].sin().sum()
    )(x)
    assert_close(got, want)


@pytest.mark.parametrize(
    ("modes", "options"),
    [
        *[(modes, {}) for modes in ("f", *SECOND)],
        ("rr", {"score_mod": lambda s, *_: s.tanh()}),
        pytest.param("rrr", {}, marks=pytest.mark.slow),
    ],
)
def test_memory_is_less_than_one_matrix_of_scores(on_cpu, modes, options):
    function = derive(lambda *inputs: (sdpa.attention(*inputs, causal=True, **options),), modes)
    inputs = qkv(2048, 2048, 4, heads=2)
    assert peak_tensor_bytes(lambda: function(*inputs)) < 2 * 2048 * 2048 * 4


def test_explain_and_the_table_say_so(monkeypatch):
    inputs, in_blocks = qkv(5, 5, 4), "the formula in blocks of rows"
    plain, flex = (sdpa.explain(*inputs, score_mod=each) for each in (None, lambda s, *_: s * 2))
    assert [kind for kind, way in plain.derivatives.items() if way == "kernels"] == [
        *("gradient", "tangent", "second derivative")
    ]
    assert f"from {in_blocks}: tangent, second derivative, " in str(flex)

    monkeypatch.setattr(tally, "current", tally.Tally())
    derive(lambda *x: (sdpa.attention(*x),), "rr")(*inputs)
    assert in_blocks not in tally.current.table()
    derive(lambda *x: (sdpa.attention(*x),), "rrr")(*inputs)
    (line,) = [line for line in tally.current.table().splitlines() if in_blocks in line]
    assert line.startswith("reference") and "higher derivative" in line
