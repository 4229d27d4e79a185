"""Comparison of the ranks' results with one process's. Every rank draws the same whole inputs."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import sdpa
from sdpa import distributed
from sdpa.distributed import shard
from sdpa.distributed._communication import hooks
from tests.support import oracle
from tests.support.compare import (
    F64,
    accumulation_dtype,
    assert_close,
    assert_lse_close,
    leaf,
    randn,
)
from tests.support.distributed.pool import PATIENCE

FORMS = ("ring_attention", "all_gather_attention", "all_to_all_attention")
HEADS = 12  # Two, three and four ranks can all share them.


def on_ranks(*sizes):
    return pytest.mark.parametrize("ranks", sizes)


def summed(tensor, group=None):
    total = tensor.clone()
    dist.all_reduce(total, group=group)
    return total


def kept_by_next_draw(shape, dropout_p):
    """The pattern that one process would use for its next call. Leaves the generator as it is."""
    with torch.random.fork_rng():
        return oracle.dropout_keep(torch.randint(2**62, (1,)), shape, dropout_p)


def assert_like_one_process(attend, inputs, *, group=None, backend="cpu", **options):
    """`attend` on shards gives the shards of the oracle's output, LSE and gradients."""
    query, key, value = inputs
    dtype, sinks = query.dtype, options.pop("sinks", None)
    grad_out, grad_lse = randn(*query.shape[:-1], value.shape[-1]), randn(*query.shape[:-1])
    grad_out = grad_out.to(dtype)

    whole = [leaf(tensor, F64) for tensor in inputs]
    whole_sinks = own_sinks = keep = None
    if sinks is not None:
        whole_sinks, own_sinks = leaf(sinks, F64), leaf(sinks, accumulation_dtype(dtype))
    if options.get("dropout_p"):
        keep = kept_by_next_draw((*query.shape[:-1], key.shape[-2]), options["dropout_p"])
    want, want_lse = oracle.attention(
        *whole, sinks=whole_sinks, keep=keep, return_lse=True, **options
    )
    torch.autograd.backward([want, want_lse], [grad_out.double(), grad_lse.double()])

    def own(tensor, dim=-2):
        return shard(tensor.detach(), dim, group=group)

    shards = [leaf(own(tensor)) for tensor in inputs]
    with sdpa.backend(backend):
        out, lse = attend(*shards, sinks=own_sinks, return_lse=True, group=group, **options)
    torch.autograd.backward([out, lse], [own(grad_out), own(grad_lse, -1).to(lse.dtype)])

    assert out.dtype == dtype
    assert_close(out, own(want), dtype, "out")
    assert_lse_close(lse, own(want_lse, -1), dtype)
    for name, got, wanted in zip(("query", "key", "value"), shards, whole, strict=True):
        assert_close(got.grad, own(wanted.grad), dtype, f"grad of {name}")
    if sinks is not None:
        assert_close(summed(own_sinks.grad, group), whole_sinks.grad, dtype, "grad of sinks")


def every_option(heads=HEADS):
    return {
        "causal": True,
        "window": (40, None),
        "softcap": 3.0,
        "alibi_slopes": torch.rand(heads) / 8,
        "sinks": randn(heads),
        "dropout_p": 0.25,
    }


@contextmanager
def ended_transfers():
    """A list that holds, after the block, the end event of each of its transfers."""
    events = []
    with distributed.register_collective_end_hook(events.append):
        yield events
    assert hooks.courier.drain(PATIENCE)
