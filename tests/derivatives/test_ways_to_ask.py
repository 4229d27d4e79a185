"""However PyTorch is asked for a first or second derivative, kernels compute it."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.utils.checkpoint import checkpoint

import sdpa
from sdpa._compat.dual_level import may_have_tangents
from tests.support import machine, oracle
from tests.support.compare import BF16, F64, assert_close, leaf, randn
from tests.support.derivatives import BACKWARD_TANGENT, TANGENT, derive, formula_calls
from tests.support.inputs import qkv
from tests.support.spying import BACKWARD, FORWARD, names, operator_calls


def net(attention, x):
    return attention(x, x.cos(), x * 2, is_causal=True)


def loss(attention, x):
    return net(attention, x).sin().sum()


def with_graph(f, x):
    x = x if x.requires_grad else leaf(x)
    return torch.autograd.grad(f(x), x, create_graph=True)[0]


def penalty(f, x):
    x = leaf(x)
    return torch.autograd.grad(with_graph(f, x).square().sum(), x)[0]


def dual_gradient(f, x):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(leaf(x), x.sin())
        return forward_ad.unpack_dual(torch.autograd.grad(f(x), x)[0]).tangent


def trained_tangent(f, x):
    x = leaf(x)
    return torch.autograd.grad(torch.mul(*func.jvp(f, (x,), (x.sin(),))), x)[0]


def transposed_tangent(f, x):
    """The recorded graph holds our operators, and is then differentiated."""
    graph = make_fx(lambda x, t: func.jvp(f, (x,), (t,))[1])(x, x.sin())
    tangent = leaf(x.sin())
    return torch.autograd.grad(graph(x, tangent), tangent)[0]


def vectorized(strategy):
    return partial(functional.hessian, vectorize=True, outer_jacobian_strategy=strategy)


WAYS = {
    "grad": (lambda f, x: func.grad(f)(x), BACKWARD),
    "vjp": (lambda f, x: func.vjp(f, x)[1](x.new_ones(()))[0], BACKWARD),
    "jacrev": (lambda f, x: func.jacrev(f)(x), BACKWARD),
    "per sample": (lambda f, x: func.vmap(func.grad(f))(torch.stack([x, x / 2])), BACKWARD),
    "grad of vmap": (lambda f, x: func.grad(lambda y: func.vmap(f)(y).sum())(x[None]), BACKWARD),
    "create_graph": (with_graph, BACKWARD),
    "jacfwd": (lambda f, x: func.jacfwd(f)(x), TANGENT),
    "linearize": (lambda f, x: func.linearize(f, x)[1](x.sin()), TANGENT),
    "transposed tangent": (transposed_tangent, BACKWARD),
    "penalty": (penalty, BACKWARD_TANGENT),
    "checkpointed penalty": (
        lambda f, x: penalty(partial(checkpoint, f, use_reentrant=False), x),
        BACKWARD_TANGENT,
    ),
    "dual gradient": (dual_gradient, BACKWARD_TANGENT),
    "trained tangent": (trained_tangent, BACKWARD_TANGENT),
    "hessian": (lambda f, x: func.hessian(f)(x), BACKWARD_TANGENT),
    "jacrev of jacfwd": (lambda f, x: func.jacrev(func.jacfwd(f))(x), BACKWARD_TANGENT),
    "vectorized hessian": (vectorized("reverse-mode"), BACKWARD_TANGENT),
    "vectorized forward hessian": (vectorized("forward-mode"), BACKWARD_TANGENT),
    "hvp": (lambda f, x: functional.vhp(f, x, x.sin())[1], BACKWARD_TANGENT),
}


@pytest.mark.parametrize("is_routed", [False, True], ids=["direct", "routed"])
@pytest.mark.parametrize("name", WAYS)
def test_kernels_run(on_cpu, name, is_routed):
    (way, kernel), x = WAYS[name], randn(2, 2, 3, 2)
    want = way(partial(loss, oracle.scaled_dot_product_attention), x.double())
    attention = stock if is_routed else sdpa.scaled_dot_product_attention
    with sdpa.activate(), operator_calls() as calls, formula_calls() as formula:
        assert_close(way(partial(loss, attention), x), want)
    assert kernel in names(calls) and not formula.called


def test_a_tangent_of_a_tangent_is_not_zero(on_cpu):
    x = randn(1, 2, 3, 2)
    with sdpa.activate():
        got = func.jacfwd(func.jacfwd(partial(loss, stock)))(x)
    assert_close(got, func.hessian(partial(loss, oracle.scaled_dot_product_attention))(x.double()))


def test_pytorchs_function_is_routed_under_vmap():
    def mapped(attention, x):
        x = leaf(x)
        out = func.vmap(partial(net, attention))(x).mul_(2)
        return torch.autograd.grad(out.sin().sum(), x)[0]

    x = randn(3, 2, 2, 5, 4)
    with sdpa.activate(), operator_calls() as calls:
        assert_close(mapped(stock, x), mapped(oracle.scaled_dot_product_attention, x.double()))
    assert {FORWARD, BACKWARD} <= names(calls)


@pytest.mark.parametrize("modes", ["r", "f", "rr", "ff"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("mapped", range(6))
@pytest.mark.parametrize("learns_options", [False, True])
def test_vmap_over_any_argument(on_cpu, modes, batch, mapped, learns_options):
    def call(attention, *inputs):
        def sample(*own):
            given = dict(zip(("mask", "sinks", "alibi_slopes"), own[3:], strict=True))
            if learns_options:
                return derive(
                    lambda *x: attention(
                        *x[:3], **dict(zip(given, x[3:], strict=True)), return_lse=True
                    ),
                    modes,
                )(*own)
            return derive(lambda *x: attention(*x, **given, return_lse=True), modes)(*own[:3])

        dims = tuple(-1 if at == mapped else None for at in range(6))
        return func.vmap(sample, dims, randomness="same")(*inputs)

    inputs = [*qkv(3, 4, 2, batch=batch), randn(3, 4), randn(2), torch.rand(batch, 2)]
    inputs[mapped] = torch.stack([inputs[mapped], inputs[mapped] / 2, -inputs[mapped]], -1)
    wants = call(oracle.attention, *[each.double() for each in inputs])
    for got, want in zip(call(sdpa.attention, *inputs), wants, strict=True):
        assert_close(got, want)


def test_samples_share_one_call(on_cpu):
    with operator_calls() as calls:
        func.vmap(func.grad(partial(loss, sdpa.scaled_dot_product_attention)))(randn(5, 2, 2, 3, 4))
    assert [shapes[0] for name, shapes in calls if name == BACKWARD] == [[10, 2, 3, 4]]


@pytest.mark.parametrize("name", ["grad", "per sample", "jacfwd", "hessian"])
def test_compiled_transforms(on_cpu, name):
    (way, kernel), x = WAYS[name], randn(1, 2, 3, 2)
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        return way(lambda y: loss(sdpa.scaled_dot_product_attention, y), x)

    compiled(x)
    with operator_calls() as calls:
        got = compiled(x)
    assert_close(got, way(partial(loss, oracle.scaled_dot_product_attention), x.double()))
    assert kernel in names(calls)


class DualStep(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(net(self.attention, forward_ad.make_dual(x, x.sin())))[1]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("attention", [sdpa.scaled_dot_product_attention, stock])
def test_compiled_code_may_open_a_dual_level(on_cpu, attention, backend):
    x = randn(1, 2, 3, 4)
    torch.compiler.reset()
    with sdpa.activate():
        got = torch.compile(DualStep(attention), backend=backend, fullgraph=True)(x)
    assert_close(got, DualStep(oracle.scaled_dot_product_attention)(x.double()))


@pytest.mark.parametrize("attention", [sdpa.scaled_dot_product_attention, stock])
def test_an_exported_program_may_open_a_dual_level(on_cpu, attention):
    x = randn(2, 3, 4)  # With four dimensions, PyTorch's own function has no tangent.
    program = torch.export.export(DualStep(attention), (x,))
    with sdpa.activate():
        got = program.module()(x)
    assert_close(got, DualStep(oracle.scaled_dot_product_attention)(x.double()))
    assert not may_have_tangents()  # Later calls would lose the short path.


def test_inductor_trains_through_a_tangent(on_cpu):
    def step(attention, x):
        return torch.mul(*func.jvp(partial(net, attention), (x,), (x.sin(),)))

    x = leaf(randn(2, 20, 2, 8).transpose(1, 2))
    torch.compiler.reset()
    with sdpa.activate():
        got = torch.compile(partial(step, stock), fullgraph=True)(x)
    want = step(oracle.scaled_dot_product_attention, x)
    assert_close(got, want)
    with operator_calls() as calls:
        assert_close(*[torch.autograd.grad(each.sum(), x)[0] for each in (got, want)])
    assert BACKWARD_TANGENT in names(calls)


def test_no_grad_keeps_no_graph(on_cpu):
    x = leaf(randn(1, 2, 3, 4))
    with torch.no_grad():
        results = func.jvp(partial(net, sdpa.scaled_dot_product_attention), (x,), (x.sin(),))
    assert not any(each.requires_grad for each in results)


def test_the_output_may_be_changed_in_place_under_a_transform(on_cpu):
    def gradient(attention, x):
        return func.grad(lambda x: net(attention, x).mul_(3).sin().sum())(x)

    x = randn(1, 2, 3, 4)
    want = gradient(oracle.scaled_dot_product_attention, x.double())
    assert_close(gradient(sdpa.scaled_dot_product_attention, x), want)


@pytest.mark.parametrize(("dtype", "other"), [(BF16, F64), (F64, BF16), (torch.float32, BF16)])
def test_a_tangent_may_have_another_dtype(on_cpu, dtype, other):
    def tangent(attention, moved, query, *rest):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attention(forward_ad.make_dual(query, moved), *rest))[1]

    inputs, moved = qkv(5, 7, 4, dtype), randn(1, 2, 5, 4, dtype=other)
    got = tangent(sdpa.attention, moved, *inputs)
    assert got.dtype == dtype
    assert_close(got, tangent(oracle.attention, *[x.double() for x in (moved, *inputs)]))


@pytest.mark.parametrize("threads", [2, 5])
def test_one_head_on_many_threads_is_right_and_repeats(isa, on_cpu, threads):
    """Its rows and keys are dealt into parts, and the sums pass through several rounds."""

    def call(attention, query, key, value, mask, sinks, slopes):
        options = {"mask": mask, "sinks": sinks, "alibi_slopes": slopes, "causal": True}
        return attention(query, key, value, **options, return_lse=True)

    inputs = [*qkv(700, 700, 8, heads=1), randn(700), randn(1), torch.rand(1) / 99]
    for modes in ("r", "rf"):
        with machine.threads(threads):
            first, second = (derive(partial(call, sdpa.attention), modes)(*inputs) for _ in "ab")
        wants = derive(partial(call, oracle.attention), modes)(*[x.double() for x in inputs])
        for got, again, want in zip(first, second, wants, strict=True):
            assert torch.equal(got, again)
            assert_close(got, want)
