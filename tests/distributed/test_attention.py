"""The three forms over a sharded sequence, against one process."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import sdpa
from sdpa import distributed
from sdpa._backends.cpu import CPU
from sdpa._backends.kernel import KernelBackend
from sdpa._dispatch.ranking import BACKENDS
from sdpa._ops.registration import register_kernel_operators
from sdpa.distributed import ring_attention, shard, unshard
from tests.support.compare import BF16, F16, F32, F64, assert_close, leaf, randn
from tests.support.distributed.checks import (
    FORMS,
    HEADS,
    assert_like_one_process,
    ended_transfers,
    every_option,
    on_ranks,
    summed,
)
from tests.support.inputs import qkv

each_form = pytest.mark.parametrize("form", FORMS)

OPTIONS = {
    "basic": dict,
    "causal": lambda: {"causal": True},
    "window within a chunk": lambda: {"window": (2, 1)},
    "window across ranks": lambda: {"window": (23, 30)},
    "only the diagonal": lambda: {"window": (0, 0)},
    "softcap and scale": lambda: {"softcap": 2.0, "scale": -0.7},
    "alibi": lambda: {"alibi_slopes": torch.rand(2, HEADS) / 4},
    "sinks": lambda: {"sinks": randn(HEADS), "causal": True},
    "dropout": lambda: {"dropout_p": 0.4},
    "every option": every_option,
}


@on_ranks(2, 3, 4)
@each_form
@pytest.mark.parametrize("options", OPTIONS)
def test_equals_one_process(ranks, form, options):
    inputs = qkv(72, 72, batch=2, heads=HEADS, kv_heads=2, value_dim=8)
    assert_like_one_process(getattr(distributed, form), inputs, **OPTIONS[options]())


@on_ranks(1, 3)
@each_form
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64], ids=str)
def test_dtypes(ranks, form, dtype):
    inputs = qkv(72, 72, dtype=dtype, heads=HEADS, kv_heads=3)
    assert_like_one_process(getattr(distributed, form), inputs, **every_option())


@on_ranks(3)
@each_form
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("rows", "keys"), [(6, 90), (90, 12)])
def test_unequal_lengths_and_rows_that_see_nothing(ranks, form, align, rows, keys):
    attend, inputs = getattr(distributed, form), qkv(rows, keys, heads=HEADS)
    assert_like_one_process(attend, inputs, align=align, causal=True, window=(20, None))
    assert_like_one_process(attend, inputs, align=align, **every_option())


@on_ranks(2)
@each_form
def test_chunks_of_several_tiles(ranks, form):
    assert_like_one_process(getattr(distributed, form), qkv(1100, 1100), causal=True, dropout_p=0.1)


@on_ranks(2)
@each_form
@pytest.mark.parametrize("lead", [(4,), (2, 3, 2), (0, 2)], ids=str)
def test_leading_dimensions(ranks, form, lead):
    inputs = [randn(*lead, 16, 8) for _ in range(3)]
    assert_like_one_process(getattr(distributed, form), inputs, causal=True)


@on_ranks(3)
@each_form
def test_the_output_follows_the_memory_order_of_the_query(ranks, form):
    query = randn(2, 8, HEADS, 16).transpose(1, 2)
    assert getattr(distributed, form)(query, query, query).stride() == query.stride()


@on_ranks(4)
@each_form
def test_a_group_whose_ranks_are_not_the_global_ones(ranks, form):
    group = dist.new_group([1, 2, 3])
    inputs = qkv(36, 36, heads=HEADS)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="that this rank belongs to"):
            getattr(distributed, form)(*inputs, group=group)
    else:
        assert_like_one_process(getattr(distributed, form), inputs, group=group, **every_option())


@on_ranks(3)
@each_form
def test_dropout_follows_the_first_rank_however_the_others_are_seeded(ranks, form):
    inputs = [leaf(tensor) for tensor in qkv(36, 36, heads=HEADS)]
    torch.manual_seed(100)
    want = sdpa.attention(*inputs, dropout_p=0.5)
    torch.manual_seed(100 + dist.get_rank())
    got = unshard(getattr(distributed, form)(*[shard(t, 2) for t in inputs], dropout_p=0.5), 2)
    assert_close(got, want)
    grads = [torch.autograd.grad(out.square().sum(), inputs) for out in (got, want)]
    for pair in zip(*grads, strict=True):
        assert_close(*pair)


@on_ranks(3)
@each_form
def test_under_activation_checkpointing(ranks, form):
    attend = partial(checkpoint, getattr(distributed, form), use_reentrant=False)
    assert_like_one_process(attend, qkv(36, 36, heads=HEADS), **every_option())


@on_ranks(2)
@each_form
def test_autocast(ranks, form):
    inputs = qkv(16, 16)
    with torch.autocast("cpu", BF16):
        got = getattr(distributed, form)(*[shard(tensor, 2) for tensor in inputs], causal=True)
    assert got.dtype == BF16
    assert_close(got, shard(sdpa.attention(*inputs, causal=True), 2))


@on_ranks(3)
@each_form
def test_the_reference_backend(ranks, form):
    attend, inputs = getattr(distributed, form), qkv(48, 36, heads=HEADS, kv_heads=2)
    with torch.profiler.profile() as profile:
        assert_like_one_process(attend, inputs, backend="reference", causal=True)
        assert_like_one_process(attend, inputs, backend="reference", **every_option())
    assert not [event for event in profile.events() if event.name.startswith("sdpa::attention")]


_calls = []


def _add_padding_backend():
    """Like a GPU's: operators of its own, which take one head dim."""
    library = torch.library.Library("padding", "DEF")
    for name in ("attention_forward", "attention_backward"):
        op = getattr(torch.ops.sdpa, name).default

        def kernel(*arguments, op=op, name=name):
            assert {each.shape[3] for each in arguments if getattr(each, "ndim", 0) == 4} == {32}
            _calls.append(name)
            return op(*arguments)

        library.define(str(op._schema).removeprefix("sdpa::"))
        library.impl(name, kernel, "CPU")
    backend = KernelBackend(
        "padding", CPU.options, register_kernel_operators("padding", "attention")
    )
    backend.head_dims, backend.equal_head_dims, backend.library = (8, 32), True, library
    BACKENDS[backend.name] = backend


@on_ranks(3)
@each_form
def test_a_backend_that_pads_serves_forward_and_backward(ranks, form):
    if "padding" not in BACKENDS:
        _add_padding_backend()
    _calls.clear()
    inputs = qkv(36, 36, dim=12, heads=HEADS, value_dim=5)
    assert_like_one_process(getattr(distributed, form), inputs, backend="padding", **every_option())
    assert _calls.count("attention_forward") == _calls.count("attention_backward") > 0


@on_ranks(2, 3, 4)
def test_the_layout_gives_every_rank_equal_causal_work(ranks):
    length, rank = 10 * ranks, dist.get_rank()
    own = shard(torch.arange(length), 0)
    first, last = 5 * rank, length - 5 * (rank + 1)
    assert own.tolist() == [*range(first, first + 5), *range(last, last + 5)]
    assert int((own + 1).sum()) * ranks == length * (length + 1) // 2


@on_ranks(3)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_unshard_undoes_shard_and_so_does_its_gradient(ranks, dim):
    x, grad = leaf(randn(6, 12, 18).mT), randn(6, 18, 12)
    whole = unshard(shard(x, dim), dim)
    whole.backward(grad)
    assert torch.equal(whole, x) and torch.equal(x.grad, grad)


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float8_e4m3fn], ids=str)
def test_unshard_takes_dtypes_that_gloo_does_not_know(ranks, dtype):
    x = torch.arange(8).to(dtype)
    assert unshard(shard(x, 0), 0).tolist() == x.tolist()


@on_ranks(2)
def test_all_to_all_as_earlier_exports_call_it(ranks):
    x, exchange = leaf(randn(2, 2)), torch.ops.sdpa_distributed.all_to_all
    out = exchange(x, 0, False, 1, False, dist.group.WORLD.group_name, ranks)
    out.sum().backward()
    assert torch.equal(out[0], x[dist.get_rank()].repeat(2)) and x.grad.eq(1).all()


@on_ranks(4)
def test_the_ring_passes_each_shard_of_grouped_heads_once_to_the_next_rank(ranks):
    query, key, value = [shard(t, 2) for t in qkv(32, 32, dtype=BF16, heads=8, kv_heads=2)]
    with ended_transfers() as events:
        ring_attention(query, key, value)
    rank = dist.get_rank()
    for kind, peer in (("send", (rank + 1) % ranks), ("recv", (rank - 1) % ranks)):
        got = [(e.step, e.peer, e.bytes) for e in events if e.kind == kind and e.step > 0]
        assert got == [(step, peer, key.nbytes) for step in (1, 1, 2, 2, 3, 3)]


def keys_sent(whole, **options):
    """How many keys, and how many keys' gradients, all ranks send in forward and in backward."""
    inputs = [leaf(shard(tensor, 2)) for tensor in whole]
    with ended_transfers() as events:
        ring_attention(*inputs, **options).sum().backward()
    sent = [e for e in events if e.kind == "send" and e.step > 0]
    passes = [
        [e.bytes for e in sent if e.operation.endswith(name)] for name in ("forward", "backward")
    ]
    one_key_and_value = 2 * whole[1][:, :, 0].nbytes
    forward, backward = (summed(torch.tensor(list(map(sum, passes)))) / one_key_and_value).tolist()
    return forward, backward - forward


@on_ranks(2, 4)
def test_the_ring_sends_only_keys_that_a_later_rank_sees(ranks):
    chunk, hops = 10, ranks - 1
    whole = qkv(2 * ranks * chunk, 2 * ranks * chunk)
    everything = 2 * ranks * chunk * hops
    assert keys_sent(whole) == (everything, everything)
    assert keys_sent(whole, causal=True)[0] == everything - chunk * hops  # Not the last chunk.
    assert keys_sent(whole, window=(0, 0)) == (0, 0)
    # An early chunk's last 3 keys make one hop, and their gradients go on round the ring. With a
    # late chunk it is the reverse. No other rank sees the last early chunk, or the last late one.
    edges = 3 * hops * (1 + hops)
    assert keys_sent(whole, window=(3, 0)) == (edges, edges)


@on_ranks(3, 4)
def test_the_ring_under_every_small_window(ranks):
    for rows, keys in ((24, 24), (24, 48), (48, 24)):
        inputs = qkv(rows, keys, heads=1)
        for window in product([0, 1, 4, 7, 13, None], [0, 3, 9, None]):
            assert_like_one_process(ring_attention, inputs, window=window)


@on_ranks(3)
def test_the_ring_computes_while_its_transfers_are_under_way(ranks):
    inputs = [leaf(shard(tensor, 2)) for tensor in qkv(36, 36)]
    letters = {"c10d::recv_": "r", "c10d::send": "s"}
    letters |= {"sdpa::attention_forward": "F", "sdpa::attention_backward": "B"}

    def order_of(work):
        with torch.profiler.profile() as profile:
            work()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return "".join(letters.get(event.name, "") for event in events)

    # The roll call, then each turn's transfers before its visible blocks.
    order = order_of(lambda: ring_attention(*inputs, causal=True))
    assert order == "rrss" + "rrssFFF" + "rrssFF" + "FF"
    order = order_of(lambda: ring_attention(*inputs).sum().backward())
    forward = "rrss" + "rrssFFFF" + "rrssFFFF" + "FFFF"
    assert order == forward + "rrss" + "rrssBB" + "rrssBBBB" + "rrssBBBB" + "rrssBB"
