"""The operators' registrations, and the Python layer under torch.compile and export."""

from functools import partial

import pytest
import torch

import sdpa
from sdpa._core.problem import Problem
from tests.support import oracle
from tests.support.compare import BF16, F32, F64, assert_close, leaf, randn
from tests.support.spying import (
    BACKWARD,
    FORWARD,
    assert_same_function,
    names,
    operator_calls,
    qkv,
)

compile_whole = partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def full_problem():
    query = randn(7, 2, 4, 8, dtype=BF16).permute(1, 2, 0, 3)
    key = randn(2, 9, 2, 8, dtype=BF16).transpose(1, 2)
    value = randn(1, 1, 9, 5, dtype=BF16).expand(2, -1, -1, -1)
    return Problem(
        *(query, key, value, 0.3, randn(1, 4, 1, 9), 3, 1, True),
        softcap=2.0,
        alibi_slopes=torch.rand(1, 4),
        sinks=randn(4),
        dropout_p=0.2,
        seed=torch.tensor([5]),
        wide_results=True,
    )


def packed_problem():
    starts = torch.tensor([0, 3, 3, 7], dtype=torch.int32)
    return Problem(*qkv(7, 7, lead=(1, 2)), 0.3, cu_seqlens_q=starts, cu_seqlens_k=starts)


@pytest.mark.parametrize(
    "make", [lambda: Problem(*qkv(dtype=F64), 0.3), full_problem, packed_problem]
)
def test_opcheck(make):
    forward, backward = torch.ops.sdpa.attention_forward, torch.ops.sdpa.attention_backward
    problem = make()
    out, row_max, row_sum = forward(*problem.arguments())
    upstream = torch.randn_like(out), torch.randn_like(row_max)
    saved = out, row_max, row_sum, problem.mask is not None
    torch.library.opcheck(backward.default, (*upstream, *saved, *problem.arguments()))
    for name in ("query", "key", "value", "mask", "sinks"):
        if getattr(problem, name) is not None:
            setattr(problem, name, leaf(getattr(problem, name)))
    torch.library.opcheck(forward.default, problem.arguments())


def test_problem_mirrors_the_schema():
    schema = torch.ops.sdpa.attention_forward.default._schema.arguments
    by_name = Problem(**{argument.name: argument.name for argument in schema})
    assert by_name.arguments() == tuple(argument.name for argument in schema)
    for argument, default in list(zip(schema, Problem(*"qkv").arguments(), strict=True))[4:]:
        assert default == argument.default_value, argument.name


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
def test_one_graph_serves_every_length(backend):
    def layer(attend, query, key, value, mask, sinks):
        options = {"causal": True, "window": (4, None), "softcap": 5.0, "return_lse": True}
        out, lse = attend(query.transpose(1, 2), key, value, mask=mask, sinks=sinks, **options)
        return out * lse[..., None]

    compiled = compile_whole(partial(layer, sdpa.attention), dynamic=True)
    for rows, keys in ((7, 9), (13, 13), (21, 11)):
        key, value = randn(2, 3, keys, 8), randn(2, 3, keys, 8)
        inputs = randn(2, rows, 6, 8), key, value, randn(rows, keys), randn(6)
        with sdpa.backend(backend), torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_function(compiled, partial(layer, oracle.attention), inputs)


def test_compiled_code_follows_the_forced_backend():
    compiled, inputs = compile_whole(sdpa.scaled_dot_product_attention), qkv(lead=(3,))
    for backend in ("cpu", "torch", "cpu"):
        with sdpa.backend(backend), operator_calls() as calls:
            assert_close(compiled(*inputs), oracle.attention(*inputs))
        assert (FORWARD in names(calls)) == (backend == "cpu")


def test_forcing_inside_compiled_code():
    @compile_whole
    def layer(*inputs):
        with sdpa.backend("reference"):
            return sdpa.attention(*inputs)

    inputs = qkv()
    with operator_calls() as calls:
        assert_close(layer(*inputs), oracle.attention(*inputs))
    assert FORWARD not in names(calls)
    assert sdpa.explain(*inputs).backend == "cpu"


def test_compiled_calls_draw_their_own_dropout_and_autocast(on_cpu):
    @compile_whole
    def twice(*inputs):
        return [sdpa.attention(*inputs, dropout_p=0.5) for _ in range(2)]

    with torch.autocast("cpu", dtype=BF16):
        first, second = twice(*qkv())
    assert first.dtype == BF16 and not torch.equal(first, second)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_compiled_torch_func(on_cpu, transform):
    x = randn(2, 3, 7, 8)
    got = compile_whole(transform(lambda x: sdpa.attention(x, x, x).sin().sum()))(x)
    assert_close(got, transform(lambda x: oracle.attention(x, x, x).sin().sum())(x), F32)


def test_exported_program_keeps_lengths_free_and_has_gradients(on_cpu):
    class Layer(torch.nn.Module):
        def forward(self, query, key, value):
            return sdpa.attention(query, key, value, causal=True)

    rows, keys = {2: torch.export.Dim("rows")}, {2: torch.export.Dim("keys")}
    program = torch.export.export(Layer(), tuple(qkv()), dynamic_shapes=(rows, keys, keys))
    with operator_calls() as calls:
        assert_same_function(program.module(), partial(oracle.attention, causal=True), qkv(12, 5))
    assert {FORWARD, BACKWARD} <= names(calls)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_key_length_read_from_data(on_cpu, strict):
    class Step(torch.nn.Module):
        def forward(self, query, key, value, length):
            keys = length.item()
            torch._check(keys >= 1)
            torch._check(keys <= key.shape[2])
            return sdpa.attention(query, key[:, :, :keys], value[:, :, :keys], causal=True)

    query, key, value = qkv(2, 9)
    program = torch.export.export(Step(), (query, key, value, torch.tensor(4)), strict=strict)
    want = oracle.attention(query, key[:, :, :6], value[:, :, :6], causal=True)
    assert_close(program.module()(query, key, value, torch.tensor(6)), want)
