"""Whole graphs under Inductor, and export."""

import io
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from sdpa import distributed
from sdpa.distributed import TensorParallelAttention, shard, sharded_decode, unshard
from tests.support import oracle
from tests.support.compare import assert_close, leaf, randn
from tests.support.distributed import layers
from tests.support.distributed.checks import (
    FORMS,
    HEADS,
    assert_like_one_process,
    every_option,
    on_ranks,
)
from tests.support.inputs import qkv


@contextmanager
def compiler(**options):
    """Gives a `compile` that may not recompile, and must make the same graph on every rank."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    # Inductor's own generator would draw another seed than the oracle's.
    with (
        torch._inductor.config.patch(fallback_random=True),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        yield partial(torch.compile, backend=counter, fullgraph=True, **options)
    by_rank = [None] * dist.get_world_size()
    code = [graph.print_readable(print_output=False) for graph in counter.graphs]
    dist.all_gather_object(by_rank, [re.sub(r"0x\w+", "", text) for text in code])
    assert counter.graphs and all(each == by_rank[0] for each in by_rank)


def checkpointed(function):
    return lambda *tensors, **options: checkpoint(
        function, *tensors, use_reentrant=False, **options
    )


@pytest.mark.parametrize(
    ("form", "ranks"),
    [
        *[(form, 3) for form in FORMS],
        *[pytest.param(form, n, marks=pytest.mark.slow) for form in FORMS for n in (2, 4)],
    ],
)
def test_a_checkpointed_form_equals_one_process(ranks, form):
    inputs = qkv(16 * ranks, 16 * ranks, heads=HEADS, kv_heads=2)
    with compiler() as compile:
        attend = compile(checkpointed(getattr(distributed, form)))
        assert_like_one_process(attend, inputs, **every_option())


@on_ranks(2)
@pytest.mark.parametrize(
    "form", [FORMS[0], *[pytest.param(form, marks=pytest.mark.slow) for form in FORMS[1:]]]
)
def test_one_graph_serves_every_length(ranks, form):
    def attend(*whole):
        shards = [shard(tensor, 2) for tensor in whole]
        return unshard(getattr(distributed, form)(*shards, causal=True), 2)

    with compiler(dynamic=True) as compile:
        compiled = compile(attend)
        for length in (24, 40, 72):
            inputs = [leaf(tensor) for tensor in qkv(length, length, heads=4)]
            got, want = compiled(*inputs), oracle.attention(*inputs, causal=True)
            assert_close(got, want)
            grads = [torch.autograd.grad(out.square().sum(), inputs) for out in (got, want)]
            for pair in zip(*grads, strict=True):
                assert_close(*pair)


@pytest.mark.parametrize("ranks", [2, *[pytest.param(n, marks=pytest.mark.slow) for n in (3, 4)]])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_checkpointed_layer_equals_one_process(ranks, sequence_parallel):
    with compiler() as compile:
        layers.assert_layer_like_one_process(
            sequence_parallel, lambda layer: compile(checkpointed(layer)), **every_option(24)
        )


@on_ranks(2)
def test_the_fused_matmuls_on_a_group_of_their_own(ranks):
    group, inputs = dist.new_group(), [leaf(randn(4, 4) + dist.get_rank()) for _ in range(3)]

    def there_and_back(x, up, down):
        hidden = distributed.fused_all_gather_matmul(x, up, group=group).relu()
        return distributed.fused_matmul_reduce_scatter(hidden, down, group=group)

    with compiler() as compile:
        outs = compile(there_and_back)(*inputs), there_and_back(*inputs)
        grads = [torch.autograd.grad(out.square().sum(), inputs) for out in outs]
    for pair in (outs, *zip(*grads, strict=True)):
        assert_close(*pair)


@on_ranks(3)
def test_decode(ranks):
    query, key, value = qkv(2, 8 * ranks)
    own = [tensor.chunk(ranks, 2)[dist.get_rank()].contiguous() for tensor in (key, value)]
    with compiler() as compile:
        step = compile(sharded_decode)
        for total in (19, 20):
            filled = torch.tensor([min(total - 8 * dist.get_rank(), 8)], dtype=torch.int32)
            want = oracle.attention(query, key[:, :, :total], value[:, :, :total], causal=True)
            assert_close(step(query, *own, cache_seqlens=filled, causal=True), want)


class _Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = TensorParallelAttention(8, 2, sequence_parallel=True)

    def forward(self, x):
        heads = self.layer(shard(x, 1), causal=True)[:, None]
        return unshard(distributed.ring_attention(heads, heads, heads, causal=True), 2)


@on_ranks(2)
def test_an_exported_program_reloads_and_has_gradients(ranks):
    model, x, file = _Model(), leaf(randn(2, 12, 8)), io.BytesIO()
    torch.export.save(torch.export.export(model, (x.detach(),)), file)
    file.seek(0)
    got, want = torch.export.load(file).module()(x), model(x)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(out.square().sum(), x)[0] for out in (got, want)])
