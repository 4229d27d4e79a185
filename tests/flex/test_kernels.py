"""What the CPU kernels promise for functions: skipping, repeatable sums, accuracy and memory."""

import math
from functools import partial

import pytest
import torch

import sdpa
from bench.measure import peak_memory
from sdpa.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from tests.support import oracle
from tests.support.compare import F32, F64, assert_close, leaf, randn

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def with_gradients(attend, *inputs):
    leaves = [leaf(each) for each in inputs]
    out = attend(*leaves)
    return out, *torch.autograd.grad(out.sin().sum(), leaves)


@pytest.mark.parametrize("rows", [1, 5, 100])
@pytest.mark.parametrize("shown", [[(128, 256), (384, 512)], [(0, 128), (256, 384), (640, 700)]])
def test_hidden_blocks_are_never_read(isa, rows, shown):
    """Weights of zero would still multiply the NaN that is planted there."""
    position = torch.arange(700)
    visible = sum((position >= first) & (position < end) for first, end in shown).bool()
    query, key, value = randn(1, 2, rows, 16), *randn(2, 1, 2, 700, 16)
    blocks = create_block_mask(lambda b, h, i, j: visible[j], None, None, rows, 700, "cpu")
    poisoned = [each.masked_fill(~visible[:, None], math.nan) for each in (key, value)]
    got = with_gradients(lambda *qkv: flex_attention(*qkv, block_mask=blocks), query, *poisoned)
    want = with_gradients(lambda *qkv: oracle.attention(*qkv, mask=visible), query, key, value)
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


def test_a_partial_block_is_trimmed_to_cells(isa):
    query, key, value = randn(3, 1, 1, 128, 16)
    blocks = create_block_mask(lambda b, h, i, j: (j >= 50) & (j < 75), None, None, 128, 128, "cpu")
    want = oracle.attention(query, key[:, :, 50:75], value[:, :, 50:75])
    for outside in (slice(0, 48), slice(80, 128)):
        key[:, :, outside] = value[:, :, outside] = math.nan
    assert_close(flex_attention(query, key, value, block_mask=blocks), want)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("block", [(32, 16), (64, 48), (5, 7)])
@pytest.mark.parametrize("window", [None, (100, None)])
def test_the_lists_decide_before_the_mask_does(isa, rows, block, window):
    """A full block is visible, and an unlisted one hidden, whatever `mask_mod` says."""
    states = torch.randint(3, (2, 3, -(-rows // block[0]), -(-150 // block[1])))
    lists = [
        each
        for listed in (states == 1, states == 2)
        for each in (listed.sum(-1).int(), listed.int().argsort(descending=True).int())
    ]
    blocks = BlockMask.from_kv_blocks(*lists, block, lambda b, h, i, j: i % 3 != j % 2, (rows, 150))
    i, j = torch.arange(rows)[:, None], torch.arange(150)
    state = states[:, :, i // block[0], j // block[1]]
    visible = (state == 2) | ((state == 1) & (i % 3 != j % 2))
    inputs = randn(2, 3, rows, 8), *randn(2, 2, 3, 150, 8)
    got = with_gradients(partial(sdpa.attention, block_mask=blocks, window=window), *inputs)
    want = with_gradients(partial(oracle.attention, mask=visible, window=window), *inputs)
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


def test_a_function_may_lift_a_score_out_of_a_faint_mask(isa):
    query, key, value = randn(3, 1, 1, 128, 8, dtype=F64)
    mask = torch.zeros(128, 128, dtype=F64).index_fill(1, torch.arange(64, 128), -1e4)
    got = sdpa.attention(
        query, key, value, mask=mask, score_mod=lambda s, b, h, i, j: s - mask[i, j]
    )
    assert_close(got, oracle.attention(query, key, value))


# Small tables are summed in a copy for each thread, and large ones in place.
TABLES = {
    "small": ((2, 31), lambda table, b, h, i, j: table[h, (i - j) % 31]),
    "by head": ((2, 140_000), lambda table, b, h, i, j: table[h, (i - j) * 200]),
    "by score": ((2, 2, 600, 600), lambda table, b, h, i, j: table[b, h, i, j]),
    "by position": ((600, 600), lambda table, b, h, i, j: table[i, j]),
    "twice": ((600, 600), lambda table, b, h, i, j: table[i, j] * table[j, i]),
    "scattered": ((300_000,), lambda table, b, h, i, j: table[(i ^ j) + h]),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("count", [2, 7])
def test_captured_gradients_are_right_and_repeat(threads, name, count):
    shape, bias = TABLES[name]
    inputs = *randn(3, 2, 2, 600, 16), randn(*shape)
    indices = torch.meshgrid(*map(torch.arange, (2, 2, 600, 600)), indexing="ij")

    def attend(query, key, value, table):
        return flex_attention(query, key, value, lambda s, *at: s + bias(table, *at))

    threads(count)
    first, *others = (with_gradients(attend, *inputs) for _ in range(4))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))
    want = with_gradients(
        lambda *qkv: oracle.attention(*qkv[:3], mask=bias(qkv[3], *indices)),
        *[each.double() for each in inputs],
    )
    for pair in zip(first, want, strict=True):
        assert_close(*pair)


SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.5,
    8.0,
    88.5,
    89.0,
    -104.0,
    710.0,
    1e30,
    math.inf,
    -math.inf,
]
UNARY = [
    "floor",
    "round",
    "sqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "tanh",
    "sigmoid",
    "erf",
    "sin",
    "cos",
]


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("name", UNARY)
def test_elementary_functions_over_their_domains(isa, name, dtype):
    """With one key, a row's largest score is the function's value."""
    sizes = torch.logspace(-12, 7, 3000, dtype=F64) * (1 + torch.rand(3000, dtype=F64) / 100)
    x = torch.cat([sizes, -sizes, torch.linspace(-9, 9, 2001), torch.tensor(SPECIAL)]).to(dtype)
    function, zeros = getattr(torch, name), torch.zeros(1, 1, len(x), 1, dtype=dtype)

    def value_of(formula):
        one_key, aux = zeros[:, :, :1], AuxRequest(max_scores=True)
        score_mod = lambda s, b, h, i, j: formula(function(x[i]))  # noqa: E731
        return flex_attention(zeros, one_key, one_key, score_mod, return_aux=aux)[1].max_scores[
            0, 0
        ]

    want = function(x.double()).to(dtype)
    assert torch.equal(value_of(torch.isnan) == 1, want.isnan())
    got, want, info = value_of(lambda y: y)[~want.isnan()], want[~want.isnan()], torch.finfo(dtype)
    # Near a root of a wave, only the argument's own precision can be asked for.
    least = info.eps if name in ("sin", "cos") else 2 * info.tiny
    steps = 7 if name == "tanh" else 4  # That is softcap's, on softmax's short polynomial.
    torch.testing.assert_close(got, want, rtol=steps * info.eps, atol=least)


def test_memory_is_linear():
    def step(length):
        blocks = create_block_mask(
            lambda b, h, i, j: (i - j).abs() < 100, None, None, length, length, "cpu"
        )
        x, table = leaf(randn(1, 1, length, 16)), leaf(randn(200))
        out = flex_attention(x, x, x, lambda s, b, h, i, j: s.tanh() + table[i - j], blocks)
        out.sum().backward()

    step(256)
    assert peak_memory(lambda: step(16_384)) < 16_384**2 / 8
