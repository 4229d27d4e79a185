"""Uses each feature that leans on private names of torch, and checks its results.

As a script, it checks an installation that has nothing but the library's own dependencies.
"""

import os
import runpy
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

formula = runpy.run_path(str(Path(__file__).with_name("oracle.py")))["attention"]
FORWARD = "sdpa::attention_forward"


def exact(*inputs, **options):
    return formula(*inputs, **options).to(inputs[0].dtype)


def check(attend, want=exact, shape=(2, 2, 20, 8)):
    """Compares the output and the gradients, and the output where none is wanted."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for _ in range(3)]

    def results(function):
        for tensor in inputs:
            tensor.grad = None
        out = function(*inputs)
        out.sin().sum().backward()
        return out, [tensor.grad for tensor in inputs], function(*[x.detach() for x in inputs])

    torch.testing.assert_close(results(attend), results(want), rtol=1e-4, atol=1e-5)


def operators_of(work):
    with torch.profiler.profile() as profile:
        work()
    return {event.name for event in profile.events()}


def attention(sdpa):
    with sdpa.backend("cpu"):
        check(sdpa.scaled_dot_product_attention)
        check(sdpa.scaled_dot_product_attention, shape=(2, 20, 8))
        check(lambda *x: sdpa.attention(*x, softcap=2.0), lambda *x: exact(*x, softcap=2.0))


def transforms(sdpa):
    def tangent(attend):
        return lambda *x: torch.func.jvp(attend, x, x)[1]

    def gradient(attend):
        return torch.func.grad(lambda *x: attend(*x).sin().sum())

    def dual_tangent(attend):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attend(forward_ad.make_dual(x.clone(), x), x, x)).tangent

    x = torch.randn(2, 2, 20, 8)
    torch.testing.assert_close(dual_tangent(sdpa.attention), dual_tangent(exact))
    for transform in (torch.func.vmap, tangent, gradient):
        check(transform(sdpa.attention), transform(exact))


def routing(sdpa):
    def residual(attend):
        return lambda query, *others: (hidden := query * 1).add_(attend(hidden, *others))

    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    tokens = torch.randn(2, 100, 16)
    with torch.no_grad():
        want = layer(tokens)
    heads = torch.randn(20, 2, 8).transpose(0, 1)
    strides = F.scaled_dot_product_attention(heads, heads, heads).stride()  # They vary by release.
    with sdpa.activate():
        assert FORWARD in operators_of(lambda: check(F.scaled_dot_product_attention))
        check(residual(F.scaled_dot_product_attention), lambda *x: x[0] + exact(*x), (2, 20, 8))
        assert F.scaled_dot_product_attention(heads, heads, heads).stride() == strides
        with torch.no_grad():
            torch.testing.assert_close(layer(tokens), want)


def checkpointing(sdpa):
    for reentrant in (False, True):

        def recomputed(*inputs, reentrant=reentrant):
            return checkpoint(F.scaled_dot_product_attention, *inputs, use_reentrant=reentrant)

        with sdpa.activate(), sdpa.backend("cpu"):
            check(recomputed)


def checkpointing_after_the_block(sdpa):
    def recomputed(*inputs):
        with sdpa.activate(), sdpa.backend("reference"):
            return checkpoint(F.scaled_dot_product_attention, *inputs, use_reentrant=False)

    check(recomputed)


def compiling(sdpa, backend="aot_eager"):
    """Returns whether the compiled code ran our kernel while activated, and while not."""
    torch.compiler.reset()
    check(torch.compile(sdpa.attention, backend=backend))
    stock = torch.compile(lambda *x: F.scaled_dot_product_attention(*x), backend=backend)
    routed = []
    for switch in (sdpa.activate, sdpa.deactivate):
        switch()
        check(stock)
        routed.append(FORWARD in operators_of(lambda: check(stock)))
    return routed


def functions(sdpa, wrap=lambda function: function):
    from torch.nn.attention.flex_attention import flex_attention

    def score_mod(score, batch, head, row, key):
        return score + bias[row, key]

    bias = torch.randn(20, 20)
    check(wrap(lambda *x: sdpa.attention(*x, score_mod=score_mod)), lambda *x: exact(*x, mask=bias))
    with sdpa.activate():
        check(wrap(lambda *x: flex_attention(*x, score_mod)), lambda *x: exact(*x, mask=bias))


def custom_gradients(sdpa):
    class Reversed(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda score: score)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: -grad)

    query, key, value = torch.randn(3, 1, 2, 20, 8).unbind()
    query.requires_grad_()
    out = sdpa.attention(query, key, value, score_mod=lambda score, *_: Reversed.apply(score))
    got, plain = (torch.autograd.grad(x.sum(), query)[0] for x in (out, exact(query, key, value)))
    torch.testing.assert_close(got, -plain, rtol=1e-4, atol=1e-4)


def compiling_functions(sdpa):
    torch.compiler.reset()
    functions(sdpa, lambda function: torch.compile(function, backend="aot_eager"))


def lowering(sdpa):
    class Stock(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 2, 20, 8)
    with sdpa.activate():
        program = torch.export.export(Stock(), (x,)).run_decompositions()
    assert "attention" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), exact(x, x, x))


def graphs(sdpa):
    step, x = sdpa.graphed(lambda x: sdpa.attention(x, x, x)), torch.randn(1, 2, 5, 8)
    for _ in range(3):
        torch.testing.assert_close(step(x), exact(x, x, x))


def ring(sdpa, rank=0, ranks=1, folder=None):
    def attend(*inputs):
        shards = [sdpa.distributed.shard(x, 2) for x in inputs]
        return sdpa.distributed.unshard(sdpa.distributed.ring_attention(*shards, causal=True), 2)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as own:
        dist.init_process_group(
            "gloo", f"file://{folder or own}/store", rank=rank, world_size=ranks
        )
        try:
            for backend in ("cpu", "reference"):
                with sdpa.backend(backend):
                    check(attend, lambda *x: exact(*x, causal=True))
        finally:
            dist.destroy_process_group()


def _ring_rank(rank, ranks, folder):
    import sdpa

    ring(sdpa, rank, ranks, folder)


if __name__ == "__main__":
    import sdpa

    for feature in (
        attention,
        transforms,
        routing,
        checkpointing,
        checkpointing_after_the_block,
        functions,
        custom_gradients,
        compiling_functions,
        lowering,
        graphs,
    ):
        feature(sdpa)
    for compiler in ("aot_eager", "inductor"):
        assert compiling(sdpa, compiler) == [True, False]
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.spawn(_ring_rank, (2, store), nprocs=2)
