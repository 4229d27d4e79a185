"""DTensors through `sdpa.attention`."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import sdpa
from sdpa._backends.cpu import CPU
from tests.support import oracle
from tests.support.compare import F64, assert_close, assert_lse_close, leaf, randn
from tests.support.distributed.checks import kept_by_next_draw, on_ranks
from tests.support.inputs import qkv

BATCH, HEADS, LENGTH, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def collectives_of_a_right_answer(mesh, placements, tensors, attend=sdpa.attention, **options):
    """Checks results and gradients. `placements` has an entry for each tensor that is a DTensor."""
    exact = {name: leaf(tensor, F64) for name, tensor in tensors.items()}
    given = {
        name: leaf(spread(tensor, mesh, placements[name]) if name in placements else tensor)
        for name, tensor in tensors.items()
    }
    grad, keep = torch.randn_like(tensors["query"]), None
    if options.get("dropout_p"):
        keep = kept_by_next_draw((*grad.shape[:3], tensors["key"].shape[2]), options["dropout_p"])
    want, want_lse = oracle.attention(**exact, keep=keep, return_lse=True, **options)
    upstream = [grad, grad[..., 0].contiguous()]
    torch.autograd.backward([want, want_lse], [each.double() for each in upstream])
    upstream = [spread(each, mesh, placements["query"]) for each in upstream]
    # Under a dispatch mode, a compiled function would run eagerly.
    counting = CommDebugMode() if attend is sdpa.attention else nullcontext()
    with sdpa.backend("cpu"), counting as communication:
        out, lse = attend(**given, return_lse=True, **options)
        grads = torch.autograd.grad([out, lse], list(given.values()), upstream)
    assert_close(whole(out), want)
    assert_lse_close(whole(lse), want_lse)
    for name, got in zip(given, grads, strict=True):
        assert_close(whole(got), exact[name].grad, label=f"grad of {name}")
    return communication and communication.get_total_counts()


def named(inputs):
    return dict(zip(("query", "key", "value"), inputs, strict=True))


@on_ranks(2, 3, 4)
@pytest.mark.parametrize("placement", [BATCH, HEADS, WHOLE], ids=str)
def test_no_communication(ranks, placement):
    mesh = init_device_mesh("cpu", (ranks,))
    tensors = named(qkv(10, 14, batch=ranks, heads=2 * ranks, kv_heads=ranks))
    placements = {name: [placement] for name in tensors}
    tensors.update(sinks=randn(2 * ranks), mask=randn(10, 14))
    placements.update(sinks=[Shard(0) if placement == HEADS else WHOLE], mask=[WHOLE])
    options = {"alibi_slopes": torch.rand(ranks, 2 * ranks), "dropout_p": 0.3, "softcap": 4.0}
    # The same shapes again with other scalars, which a cache must not confuse.
    for more in ({"causal": True}, {}, {"scale": 0.1}, {"causal": True, "align": "top_left"}):
        assert collectives_of_a_right_answer(mesh, placements, tensors, **options, **more) == 0


@on_ranks(4)
@pytest.mark.parametrize("placement", [(BATCH, HEADS), (HEADS, HEADS), (WHOLE, BATCH)], ids=str)
def test_a_mesh_of_two_dimensions(ranks, placement):
    mesh = init_device_mesh("cpu", (2, 2))
    tensors = {**named(qkv(10, 10, batch=2, heads=8, kv_heads=4)), "mask": randn(2, 8, 10, 10)}
    placements = dict.fromkeys(tensors, placement)
    options = {"dropout_p": 0.3, "alibi_slopes": torch.rand(8)}
    assert collectives_of_a_right_answer(mesh, placements, tensors, **options) == 0


@on_ranks(3)
@pytest.mark.parametrize(
    ("shape", "query", "keys"),
    [
        pytest.param({"batch": 4}, BATCH, BATCH, id="uneven batch"),
        pytest.param({"batch": 2}, BATCH, BATCH, id="a rank with nothing"),
        pytest.param({"heads": 5}, HEADS, HEADS, id="uneven heads"),
        pytest.param({"heads": 6, "kv_heads": 1}, HEADS, WHOLE, id="one key head"),
    ],
)
def test_irregular_shards_stay_in_place_too(ranks, shape, query, keys):
    mesh, tensors = init_device_mesh("cpu", (ranks,)), named(qkv(9, 9, **shape))
    placements = {"query": [query], "key": [keys], "value": [keys]}
    assert collectives_of_a_right_answer(mesh, placements, tensors, dropout_p=0.3) == 0


@on_ranks(3)
@pytest.mark.parametrize(
    ("query", "keys"), [(LENGTH, LENGTH), (HEADS, WHOLE), (BATCH, LENGTH), (WHOLE, BATCH)], ids=str
)
def test_other_placements_communicate_and_are_right(ranks, query, keys):
    """Three ranks would cut these groups of heads apart. The plain tensors count as replicated."""
    tensors = named(qkv(9, 9, batch=3, heads=6, kv_heads=2))
    tensors.update(sinks=randn(6), mask=randn(3, 6, 9, 9))
    placements = {"query": [query], "key": [keys], "value": [keys]}
    mesh = init_device_mesh("cpu", (ranks,))
    assert collectives_of_a_right_answer(mesh, placements, tensors, causal=True, dropout_p=0.3) > 0


@on_ranks(2)
def test_compiled_ranks_that_share_a_cache_keep_their_own_heads(ranks):
    mesh, tensors = init_device_mesh("cpu", (ranks,)), named(qkv(8, 8, heads=4))
    placements = {name: [HEADS] for name in tensors}
    options = {"alibi_slopes": torch.rand(4), "dropout_p": 0.3, "causal": True}
    with torch._inductor.config.patch(fallback_random=True):
        for _ in range(2):  # The second time, every rank finds a graph in the cache.
            torch.compiler.reset()
            attend = torch.compile(sdpa.attention, fullgraph=True)
            collectives_of_a_right_answer(mesh, placements, tensors, attend, **options)


@pytest.mark.slow  # PyTorch takes most of a minute to plan its own sharded attention.
@on_ranks(2)
def test_activation_leaves_length_shards_to_pytorch(ranks):
    # Its context parallelism reorders them, so attending over the gathered whole would be wrong.
    mesh = init_device_mesh("cpu", (ranks,))
    for placement, is_routed in ((HEADS, True), (LENGTH, False)):
        inputs = [spread(tensor, mesh, [placement]) for tensor in qkv(8, 8)]
        with sdpa.activate(), mock.patch.object(CPU, "run", wraps=CPU.run) as ours:
            torch.nn.functional.scaled_dot_product_attention(*inputs)
        assert ours.called == is_routed
