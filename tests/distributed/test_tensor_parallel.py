"""The fused matmuls, and the layer that uses them."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from sdpa.distributed import (
    TensorParallelAttention,
    fused_all_gather_matmul,
    fused_matmul_reduce_scatter,
    shard,
    unshard,
)
from tests.support.compare import BF16, F32, F64, assert_close, leaf, randn
from tests.support.distributed.checks import ended_transfers, every_option, on_ranks
from tests.support.distributed.layers import BATCH, HEADS, LENGTH, assert_layer_like_one_process

each_layout = pytest.mark.parametrize(
    ("shape", "dim", "balanced", "dtype"),
    [((24, 7), -2, False, F32), ((2, 24, 7), 1, True, F32), ((24, 3, 7), 0, False, BF16)],
    ids=str,
)
each_mode = pytest.mark.parametrize("sequence_parallel", [False, True])


def own_part(x, dim, balanced):
    x = x.detach()
    return shard(x, dim) if balanced else x.chunk(dist.get_world_size(), dim)[dist.get_rank()]


@on_ranks(1, 2, 3, 4)
@each_layout
def test_all_gather_matmul(ranks, shape, dim, balanced, dtype):
    rank, own = dist.get_rank(), partial(own_part, dim=dim, balanced=balanced)
    x, weights = leaf(randn(*shape, dtype=dtype), F64), leaf(randn(ranks, 7, 5, dtype=dtype), F64)
    grads = randn(ranks, *shape[:-1], 5, dtype=dtype)
    wants = torch.stack([x @ weight for weight in weights])
    wants.backward(grads.double())

    own_x, weight = leaf(own(x), dtype), leaf(weights[rank], dtype)
    out = fused_all_gather_matmul(own_x, weight, dim, balanced=balanced)
    out.backward(grads[rank])
    assert out.dtype == dtype and out.is_contiguous()
    assert_close(out, wants[rank])
    assert_close(own_x.grad, own(x.grad))
    assert_close(weight.grad, weights.grad[rank])


@on_ranks(1, 2, 3, 4)
@each_layout
def test_matmul_reduce_scatter(ranks, shape, dim, balanced, dtype):
    rank, own = dist.get_rank(), partial(own_part, dim=dim, balanced=balanced)
    xs = leaf(randn(ranks, *shape, dtype=dtype), F64)
    weights, grad = leaf(randn(ranks, 7, 5, dtype=dtype), F64), randn(*shape[:-1], 5, dtype=dtype)
    want = sum(x @ weight for x, weight in zip(xs, weights, strict=True))
    want.backward(grad.double())

    x, weight = leaf(xs[rank], dtype), leaf(weights[rank], dtype)
    out = fused_matmul_reduce_scatter(x, weight, dim, balanced=balanced)
    out.backward(own(grad))
    assert out.dtype == dtype
    assert_close(out, own(want))
    assert_close(x.grad, xs.grad[rank])
    assert_close(weight.grad, weights.grad[rank])


class _Unused(torch.autograd.Function):
    """Gives its input an undefined gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


@on_ranks(2)
def test_a_rank_whose_product_gets_no_gradient_still_takes_part(ranks):
    x, weight = leaf(randn(2, 3)), randn(3, 4)
    out = fused_all_gather_matmul(x, weight)
    (_Unused.apply(out) if dist.get_rank() else out).sum().backward()
    assert_close(x.grad, weight.sum(1).expand(2, 3))


@on_ranks(3)
def test_each_transfer_starts_before_the_next_matmul(ranks):
    letters = {"c10d::recv_": "r", "c10d::send": "s", "aten::mm": "M"}
    for function, wanted in (
        (fused_all_gather_matmul, "rsM" + "rsM" + "M"),
        (fused_matmul_reduce_scatter, "M" + "rsM" + "rsM"),
    ):
        with torch.profiler.profile() as profile:
            function(randn(6, 4), randn(4, 4))
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        assert "".join(letters.get(event.name, "") for event in events) == "rrss" + wanted


@on_ranks(1, 2, 3, 4)
@each_mode
def test_the_layer_equals_one_process(ranks, sequence_parallel):
    mask = randn(HEADS, LENGTH, LENGTH)
    assert_layer_like_one_process(sequence_parallel, mask=mask, **every_option(HEADS))


@on_ranks(3)
@each_mode
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_masks_that_all_heads_share(ranks, sequence_parallel, backend):
    for mask in (torch.rand(BATCH, 1, 1, LENGTH) < 0.7, randn(LENGTH, LENGTH)):
        assert_layer_like_one_process(sequence_parallel, backend=backend, mask=mask)


@on_ranks(3)
@each_mode
def test_checkpointing_and_positions(ranks, sequence_parallel):
    def rotate(*tensors):
        return [tensor * torch.arange(LENGTH)[:, None].cos() for tensor in tensors]

    def wrap(layer):
        return partial(checkpoint, layer, use_reentrant=False)

    assert_layer_like_one_process(sequence_parallel, wrap, rotate=rotate, **every_option(HEADS))


@on_ranks(4)
def test_a_seed_gives_one_layer_at_any_number_of_ranks_and_under_autocast(ranks):
    x, alone = randn(2, 16, 32), dist.new_subgroups(1)[0]

    def layer(**options):
        torch.manual_seed(1)
        return TensorParallelAttention(32, 8, bias=True, **options)

    want = layer(group=alone)(x, causal=True)
    assert_close(layer()(x, causal=True), want)
    with torch.autocast("cpu", BF16):
        outs = [layer()(x, causal=True), layer(sequence_parallel=True)(shard(x, 1), causal=True)]
    for out in (outs[0], unshard(outs[1], 1)):
        assert out.dtype == BF16
        assert_close(out, want)


@on_ranks(2)
def test_what_the_layer_sends(ranks):
    x = randn(2, 8, 16)
    for sequence_parallel, operations in (
        (False, {"all_reduce"}),
        (True, {"all_gather_matmul", "matmul_reduce_scatter"}),
    ):
        with ended_transfers() as events:
            TensorParallelAttention(16, 4, sequence_parallel=sequence_parallel)(x)
        assert {event.operation for event in events if event.step > 0} == operations


@on_ranks(2)
def test_a_deep_copy_shares_only_the_group(ranks):
    layer = TensorParallelAttention(16, 4, group=dist.group.WORLD)
    twin, x = copy.deepcopy(layer), randn(1, 5, 16)
    assert twin.group is layer.group and twin.qkv_weight is not layer.qkv_weight
    assert torch.equal(twin(x), layer(x))
