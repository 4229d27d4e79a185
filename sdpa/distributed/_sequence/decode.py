"""Attention of a few rows, the same on every rank, over a KV cache that is sharded by length."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from sdpa._backends.base import Backend
from sdpa._core.autocast import without_autocast
from sdpa._core.options import UNBOUNDED, forward_schema, with_axis
from sdpa._core.problem import Problem
from sdpa._core.softmax import LENGTH_DIM, Softmax, share_of, weight_of
from sdpa._dispatch.ranking import BACKENDS
from sdpa._ops.fakes import fake_forward
from sdpa._ops.registration import after
from sdpa.distributed._communication.arguments import name_and_size
from sdpa.distributed._communication.channel import Channel
from sdpa.distributed._communication.library import operator
from sdpa.distributed._communication.roll_call import open_channel, refusing_together
from sdpa.distributed._sequence.forms import PREFIX, as_result, option_terms
from sdpa.distributed._sequence.planning import (
    Results,
    call_operator,
    plan_across_ranks,
    plan_with_lse,
    run_across_ranks,
)


def sharded_decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cache_seqlens: Tensor | None = None,
    group: ProcessGroup | None = None,
    **options: Any,
) -> Results:
    """`sdpa.attention` of a common `query` over all ranks' keys, joined in the order of the ranks.

    Ranks may hold any numbers of keys. `cache_seqlens`, int32 `(batch,)`, says how many of this
    rank's slots each sequence has filled. There is no `mask`, no dropout and no gradient.
    """
    group_name, _ = name_and_size(group)
    with refusing_together("sharded_decode", group_name, query):
        if options.get("mask") is not None or options.get("dropout_p"):
            raise RuntimeError("mask must be None and dropout_p 0 in sharded_decode")
        planned = plan_across_ranks(query, key, value, options)
        problem = planned.folded.problem
        if problem.needs_grad():
            raise RuntimeError("sharded_decode has no gradient: call it under torch.no_grad()")
        if cache_seqlens is not None:
            _check_lengths(cache_seqlens, problem)
            problem.key_ends = cache_seqlens
            planned.backend = plan_with_lse(problem).backend
    return run_across_ranks(planned, partial(call_operator, _decode, group_name, planned.backend))


def _check_lengths(lengths: Tensor, problem: Problem) -> None:
    batch, device = problem.query.shape[0], problem.query.device
    rule = "cache_seqlens must be an int32 tensor of shape (batch,) on the query's device"
    if not isinstance(lengths, Tensor):
        raise RuntimeError(f"{rule}, got {type(lengths).__name__}")
    if lengths.dtype != torch.int32 or lengths.shape != (batch,) or lengths.device != device:
        raise RuntimeError(
            f"{rule}, got {lengths.dtype} of shape {tuple(lengths.shape)} on {lengths.device}"
        )


@operator("sharded_decode", forward_schema(*PREFIX))
def _decode(group_name: str, backend: str, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = Problem(*arguments)
    query, key, value = problem.query, problem.key, problem.value
    with refusing_together("sharded_decode", group_name, query):
        _check_filled_slots(problem)
    widths = (key.shape[1], value.shape[1], value.shape[3])
    terms = {"query": query, "key heads, value heads and value dim": widths}
    terms.update(option_terms(problem))
    channel = open_channel("sharded_decode", group_name, query.device, **terms)

    with without_autocast(query):
        own = replace(
            problem, sinks=problem.sinks if channel.rank == 0 else None, wide_results=True
        )
        if _depends_on_positions(problem):
            part = _attend_at_positions(channel, BACKENDS[backend], own)
        else:
            part = BACKENDS[backend].forward(replace(own, window_right=UNBOUNDED))
        out, row_max, row_sum = _merge_across(channel, part)
    return as_result(out, query, problem), row_max, row_sum


_decode.register_fake(after(len(PREFIX), fake_forward))


def _check_filled_slots(problem: Problem) -> None:
    """The kernel would raise too, but only after the roll call."""
    lengths, slots = problem.key_ends, problem.key.shape[LENGTH_DIM]
    if lengths is not None and lengths.is_cpu and ((lengths < 0) | (lengths > slots)).any():
        raise RuntimeError(f"cache_seqlens must be from 0 to {slots}, got {lengths.tolist()}")


def _depends_on_positions(problem: Problem) -> bool:
    """The usual step does not: one causal row, which sees every key."""
    is_last_row = problem.bottom_right and problem.query.shape[LENGTH_DIM] == 1
    hides_later_keys = problem.window_right != UNBOUNDED and not is_last_row
    return hides_later_keys or problem.window_left != UNBOUNDED or problem.alibi_slopes is not None


def _attend_at_positions(channel: Channel, backend: Backend, own: Problem) -> Softmax:
    batch, lengths = own.query.shape[0], own.key_ends
    if lengths is None:
        lengths = own.query.new_full((batch,), own.key.shape[LENGTH_DIM], dtype=torch.int32)
    by_rank = channel.all_gather(lengths)
    # Keys on later ranks move the rows right, and keys on earlier ranks move them left.
    shifts = by_rank[channel.rank + 1 :] if own.bottom_right else -by_rank[: channel.rank]
    diagonals = shifts.sum(0).tolist()
    if len(set(diagonals)) <= 1:
        return backend.forward(replace(own, diagonal=max(diagonals, default=0)))
    # A call has one diagonal.
    parts = [
        backend.forward(_one_sequence(own, sequence, diagonal))
        for sequence, diagonal in enumerate(diagonals)
    ]
    return Softmax(*map(torch.cat, zip(*parts, strict=True)))


def _one_sequence(problem: Problem, sequence: int, diagonal: int) -> Problem:
    batched = {}
    for name in (*with_axis("batch"), *with_axis("sequences")):
        tensor = getattr(problem, name)
        if tensor is not None and len(tensor) > 1:
            batched[name] = tensor[sequence : sequence + 1]
    return replace(problem, diagonal=diagonal, **batched)


def _merge_across(channel: Channel, part: Softmax) -> Softmax:
    row_max = channel.all_reduce(part.row_max, ReduceOp.MAX)
    weight = (part.row_sum * weight_of(part.row_max, row_max))[..., None]
    sums = channel.all_reduce(torch.cat([part.out * weight, weight], -1))
    weighted_values, row_sum = sums[..., :-1], sums[..., -1:]
    row_sum_alone = row_sum[..., 0].clone(memory_format=torch.contiguous_format)
    return Softmax(share_of(weighted_values, row_sum), row_max, row_sum_alone)
