"""Checkpointing, higher-order and forward-mode derivatives, and torch.func."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sdpa
from sdpa._core.problem import Problem
from tests.support import oracle
from tests.support.compare import F64, assert_close, leaf, randn
from tests.support.spying import (
    BACKWARD,
    FORWARD,
    assert_same_function,
    names,
    operator_calls,
    qkv,
)

ours = partial(sdpa.attention, causal=True, softcap=3.0)
exact = partial(oracle.attention, causal=True, softcap=3.0)


def forcing(name):
    return sdpa.backend(name) if name else nullcontext()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "in_forward, in_backward", [("reference", None), (None, "reference"), ("cpu", "reference")]
)
def test_recomputation_uses_the_backend_of_the_forward(reentrant, in_forward, in_backward):
    def layer(*inputs):
        return ours(*inputs, dropout_p=0.3).sin()

    inputs = qkv()
    direct, recomputed = [leaf(t) for t in inputs], [leaf(t) for t in inputs]
    with forcing(in_forward):
        torch.manual_seed(1)
        layer(*direct).sum().backward()
        torch.manual_seed(1)
        out = checkpoint(layer, *recomputed, use_reentrant=reentrant)
    with forcing(in_backward), operator_calls() as calls:
        out.sum().backward()
    assert (FORWARD in names(calls)) == (in_forward != "reference")
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(direct, recomputed, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint_keeps_its_extent(reentrant):
    chosen = []

    def attend(query, key, value):
        chosen.append(sdpa.explain(query, key, value).backend)
        return ours(query, key, value)

    def layers(query, key, value):
        hidden = attend(query, key, value)
        with sdpa.backend("reference"):
            return attend(hidden, key, value)

    checkpoint(layers, *map(leaf, qkv()), use_reentrant=reentrant).sum().backward()
    assert chosen == ["cpu", "reference"] * 2


@pytest.mark.parametrize("wrap", [lambda f: f, func.vmap], ids=["direct", "vmap"])
def test_the_kernel_is_told_when_backward_will_follow(on_cpu, wrap):
    told = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.sdpa.attention_forward.default:
                told.append(Problem(*args).for_backward)
            return op(*args, **(kwargs or {}))

    query, key, value = qkv(rows=1)
    with Spy():
        wrap(ours)(query, key, value)
        wrap(ours)(query, leaf(key), value)
    assert told == [False, True]


def test_second_derivatives(on_cpu):
    def attend(query, key, value, mask, sinks):
        torch.manual_seed(0)
        return ours(query, key, value, mask=mask, sinks=sinks, dropout_p=0.2, return_lse=True)

    inputs = [*qkv(3, 4, 2, lead=(1, 2), dtype=F64), randn(3, 4, dtype=F64), randn(2, dtype=F64)]
    inputs = [leaf(t) for t in inputs]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


def test_gradient_penalty_when_one_tensor_plays_every_role(on_cpu):
    def gradient(attend, x):
        return torch.autograd.grad(attend(x, x, x).sin().sum(), x, create_graph=True)[0]

    assert_same_function(partial(gradient, ours), partial(gradient, exact), [randn(2, 3, 7, 8)])


def test_dual_tensors(on_cpu):
    query, key, value = qkv()
    with forward_ad.dual_level():
        key = forward_ad.make_dual(key, torch.randn_like(key))
        assert sdpa.explain(query, key, value).backend == "cpu"
        got, want = (forward_ad.unpack_dual(f(query, key, value)).tangent for f in (ours, exact))
        direct = torch.ops.sdpa.attention_forward(
            query, key, value, 8**-0.5, None, -1, 0, True, 0, 3.0
        )
        assert torch.equal(forward_ad.unpack_dual(direct[0]).tangent, got)
    assert_close(got, want)


TRANSFORMS = {
    "grad": func.grad,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "vmap of grad": lambda f: func.vmap(func.grad(f)),
    "grad of vmap": lambda f: func.grad(lambda x: func.vmap(f)(x).sum()),
    "functionalize": func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(on_cpu, name):
    def loss(attend, x):
        return attend(x, x.cos(), x * 2).sin().sum()

    x = randn(2, 2, 3, 4)
    got, want = (TRANSFORMS[name](partial(loss, attend))(x) for attend in (ours, exact))
    assert_close(got, want, x.dtype)


@pytest.mark.parametrize(
    "in_dims",
    [(0, 0, 0, 0, None), (2, None, None, None, None), (None, None, None, 1, None), (0, 1, 0, 0, 0)],
)
def test_vmap_runs_the_kernels(on_cpu, in_dims):
    slopes = torch.rand(2, 3)

    def mapped(attend):
        def sample(query, key, value, mask, sinks):
            return attend(query, key, value, mask=mask, sinks=sinks, alibi_slopes=slopes)

        return func.vmap(sample, in_dims)

    inputs = [
        t if dim is None else randn(4, *t.shape).movedim(0, dim)
        for t, dim in zip([*qkv(), randn(2, 1, 7, 9), randn(3)], in_dims, strict=True)
    ]
    with operator_calls() as calls:
        assert_same_function(mapped(ours), mapped(exact), inputs)
    assert {FORWARD, BACKWARD} <= names(calls)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_obeys_its_randomness_flag(on_cpu, randomness):
    twins = [t.expand(2, *t.shape) for t in qkv()]
    first, second = func.vmap(partial(ours, dropout_p=0.5), randomness=randomness)(*twins)
    assert torch.equal(first, second) == (randomness == "same")


def test_batched_upstream_gradients(on_cpu):
    query, key, value = map(leaf, qkv())
    upstream = randn(4, *query.shape)
    out, want = ours(query, key, value), exact(query, key, value)
    (want,) = torch.autograd.grad(want, key, upstream.double(), is_grads_batched=True)
    pull_back = partial(torch.autograd.grad, out, key, retain_graph=True)
    assert_close(pull_back(upstream, is_grads_batched=True)[0], want)
    assert_close(func.vmap(pull_back)(upstream)[0], want)
