"""Bad arguments, and ranks that disagree. After each, the group must still work."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import sdpa
from sdpa import distributed
from sdpa.distributed import (
    RankMismatchError,
    TensorParallelAttention,
    fused_all_gather_matmul,
    fused_matmul_reduce_scatter,
    ring_attention,
    shard,
    sharded_decode,
    unshard,
)
from sdpa.distributed._communication.channel import Channel
from sdpa.distributed._communication.roll_call import open_channel
from tests.support.compare import BF16, F32, leaf, randn
from tests.support.distributed.checks import (
    FORMS,
    assert_like_one_process,
    ended_transfers,
    on_ranks,
)
from tests.support.inputs import qkv


def assert_group_works():
    torch.manual_seed(0)  # The ranks may have drawn different amounts.
    assert_like_one_process(ring_attention, qkv(12, 12), causal=True)


def either(odd_one, others):
    return odd_one if dist.get_rank() == 1 else others


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def attend(form="ring_attention", length=8, dtype=F32, heads=6, **options):
    return getattr(distributed, form)(*qkv(length, length, dtype=dtype, heads=heads), **options)


@on_ranks(3)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        ({"length": 10}, r"is \(1, 6, 8, 16\) .* on ranks \[0, 2\] but \(1, 6, 10, 16\) .* \[1\]"),
        ({"dtype": BF16}, r"bfloat16 on ranks \[1\]"),
        ({"causal": True}, r"window is \(-1, -1\) on ranks \[0, 2\] but \(-1, 0\) on ranks \[1\]"),
        ({"scale": 0.5}, "scale is 0.25"),
        ({"softcap": 5.0}, "softcap is 0.0"),
        ({"dropout_p": 0.1}, "dropout_p is 0.0"),
        ({"align": "top_left"}, "align is bottom_right"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_ranks_that_disagree_on_attention(ranks, form, odd_one, message):
    with pytest.raises(RankMismatchError, match=message):
        attend(form, **either(odd_one, {}))
    assert_group_works()


def differentiate_different_inputs():
    query, key, value = qkv(4, 4, heads=3)
    either(query, key).requires_grad_()
    distributed.all_to_all_attention(query, key, value).sum().backward()


DISAGREEMENTS = {
    "operation is ring_attention_forward on": lambda: attend(either(FORMS[1], FORMS[0])),
    "sinks is .* checksum": lambda: attend(sinks=torch.full((6,), either(1.0, 2.0))),
    "alibi_slopes is None": lambda: attend(alibi_slopes=either(torch.rand(6), None)),
    "unshard: .* x is": lambda: unshard(randn(either(2, 4), *[1] * 40), 0),
    "dim is 0": lambda: unshard(randn(4, 4), either(1, 0)),
    "all_gather_matmul: .* x is": lambda: fused_all_gather_matmul(
        randn(either(2, 3), 4), randn(4, 4)
    ),
    "product is": lambda: fused_matmul_reduce_scatter(randn(6, 4), randn(4, either(2, 3))),
    "sharded_decode: .* query is": lambda: sharded_decode(*qkv(either(1, 2), 5)),
    "role is out on .* with return_lse": lambda: attend(FORMS[2], return_lse=either(True, False)),
    "heads is 3 on": lambda: distributed.all_to_all_attention(
        *qkv(4, 4, heads=6, kv_heads=either(1, 3))
    ),
    "role is key on": differentiate_different_inputs,
    "window is": lambda: TensorParallelAttention(6, 3)(randn(1, 4, 6), causal=either(True, False)),
}


@on_ranks(3)
@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_other_disagreements(ranks, message):
    with pytest.raises(RankMismatchError, match=message):
        DISAGREEMENTS[message]()
    assert_group_works()


@on_ranks(3)
def test_a_rank_that_skips_backward(ranks):
    out = ring_attention(*map(leaf, qkv(4, 4)))
    with pytest.raises(RankMismatchError, match=r"ring_attention_forward on ranks \[1\]"):
        either(attend, out.sum().backward)()
    assert_group_works()


LONE_MISTAKES = {
    "multiple of 2, got 7": lambda: attend(length=either(7, 8)),
    "dropout_p must be": lambda: attend(FORMS[2], dropout_p=either(2.0, 0.0)),
    "must be from 0 to 5": lambda: sharded_decode(*qkv(1, 5), cache_seqlens=int32(either(6, 5))),
    "must have shapes": lambda: fused_all_gather_matmul(randn(2, 4), randn(either(3, 4), 4)),
    "x must have shape": lambda: TensorParallelAttention(6, 3)(randn(1, 4, either(5, 6))),
    "same dtype": lambda: TensorParallelAttention(6, 3)(randn(1, 4, 6, dtype=either(BF16, F32))),
    "must match the size": lambda: TensorParallelAttention(6, 3, sequence_parallel=True)(
        randn(1, 4, 6), rotate=lambda query, key: (query * randn(either(3, 2)), key)
    ),
}


@on_ranks(3)
@pytest.mark.parametrize("message", LONE_MISTAKES)
def test_one_ranks_mistake_is_told_to_the_others(ranks, message):
    with pytest.raises(RuntimeError, match=either("", "rank 1 refused.*") + message) as caught:
        LONE_MISTAKES[message]()
    assert isinstance(caught.value, RankMismatchError) == either(False, True)
    assert_group_works()


def with_tangent():
    query, key, value = qkv(4, 4)
    with forward_ad.dual_level():
        ring_attention(forward_ad.make_dual(query, query), key, value)


def forcing_torch():
    with sdpa.backend("torch"):
        attend()


def differentiate_twice(function, *inputs):
    inputs = [leaf(tensor) for tensor in inputs]
    torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True)


def wrong_projections():
    TensorParallelAttention(6, 3).load_projections(*[torch.nn.Linear(6, 6)] * 4)


MISTAKES = {
    "mask must be None over": lambda: attend(mask=torch.ones(8, 8, dtype=torch.bool)),
    "options must be among .* got is_causal": lambda: attend(is_causal=True),
    "alibi_slopes must not require grad": lambda: attend(alibi_slopes=leaf(torch.rand(6))),
    "query heads .* multiple of 3, got 4": lambda: attend(FORMS[2], heads=4),
    "query must be this rank's own dense tensor": lambda: ring_attention(None, None, None),
    "group must be None or a ProcessGroup": lambda: attend(group="world"),
    "query must have no tangent": with_tangent,
    "under torch.func": lambda: torch.func.grad(lambda x: shard(x, 0).sum())(randn(6)),
    "forced backend cannot serve": forcing_torch,
    "ring_attention has no second": lambda: differentiate_twice(ring_attention, *qkv(4, 4)),
    "matmuls have no second": lambda: differentiate_twice(fused_all_gather_matmul, *randn(2, 2, 2)),
    "multiple of 6, got 9": lambda: shard(randn(9), 0),
    "dim must be from -1 to 0, got 1": lambda: shard(randn(6), 1),
    "multiple of 2, got 3": lambda: unshard(randn(3), 0),
    "multiple of 3, got 4": lambda: fused_matmul_reduce_scatter(randn(4, 2), randn(2, 2)),
    "dim must not be the last": lambda: fused_all_gather_matmul(randn(2, 2), randn(2, 2), 1),
    "share a floating dtype": lambda: fused_all_gather_matmul(randn(2, 2), randn(2, 2).double()),
    "dropout_p 0 in sharded_decode": lambda: sharded_decode(*qkv(1, 4), dropout_p=0.5),
    "sharded_decode has no gradient": lambda: sharded_decode(*map(leaf, qkv(1, 4))),
    "cache_seqlens must be an int32": lambda: sharded_decode(*qkv(1, 4), cache_seqlens=3),
    "num_kv_heads .* multiple of 3, got 2": lambda: TensorParallelAttention(6, 6, num_kv_heads=2),
    "num_heads must be a positive integer": lambda: TensorParallelAttention(6, 0),
    "return_lse must be": lambda: TensorParallelAttention(6, 3)(randn(1, 4, 6), return_lse=True),
    r"query must have \(in, out, bias\)": wrong_projections,
    "hook must be callable": lambda: distributed.register_process_group_hook(None),
    "needs 2 ranks, got 3": lambda: torch.ops.sdpa_distributed.shard(randn(4), 0, True, "0", 2),
}


@on_ranks(3)
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_on_every_rank(ranks, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        MISTAKES[message]()
    assert not isinstance(caught.value, dist.DistError)
    assert_group_works()


@on_ranks(3)
def test_ranks_whose_tensors_are_on_different_kinds_of_device(ranks):
    with pytest.raises(RankMismatchError, match=r"device is cpu on .* but meta on"):
        open_channel("step", dist.group.WORLD.group_name, torch.device(either("meta", "cpu")))


@on_ranks(2)
def test_gloo_is_not_asked_to_send_a_gpus_memory(ranks):
    channel = Channel("step", dist.group.WORLD.group_name)
    on_gpu = Mock(torch.Tensor, is_cpu=False, device=torch.device("cuda"))
    with pytest.raises(RuntimeError, match="cuda:nccl"), channel.exchanging([(0, on_gpu)], []):
        pass


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attend()


@on_ranks(3)
def test_the_roll_call_can_be_left_out(ranks):
    with pytest.MonkeyPatch.context() as patch, ended_transfers() as events:
        patch.setenv("SDPA_ROLL_CALL", "0")
        assert_group_works()
    assert min(event.step for event in events) == 1
