"""The two forms in which each rank keeps its rows, and the keys and values come to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sdpa._layout import empty_in_order_of
from sdpa._problem import Problem, accumulation_dtype
from sdpa.distributed import _blocks, _shards
from sdpa.distributed._blocks import LENGTH_DIM, Softmax, Upstream
from sdpa.distributed._forms import Call, define_form
from sdpa.distributed._shards import Span


def _ring_forward(call: Call) -> Softmax:
    channel, problem = call.channel, call.problem
    result = Softmax.before_any_key(problem)
    held = [problem.key.contiguous(), problem.value.contiguous()]
    for turn in range(channel.size):
        is_last = turn == channel.size - 1
        with channel.rotating([] if is_last else held) as arriving:
            _attend(call, held, _key_spans(call, owner=channel.peer(-turn)), result)
        held = arriving
    return result


def _ring_backward(call: Call, upstream: Upstream, _: bool) -> dict[str, Tensor]:
    """A shard's gradients follow it round the ring one turn behind, so they overlap too."""
    channel, problem = call.channel, call.problem
    grad_query = _zero_grad_query(problem)
    held = [problem.key.contiguous(), problem.value.contiguous()]
    held_grads: list[Tensor] = []
    for turn in range(channel.size):
        passed_on = [] if turn == channel.size - 1 else held
        with channel.rotating([*passed_on, *held_grads]) as arriving:
            keys = _key_spans(call, owner=channel.peer(-turn))
            held_grads = _differentiate(call, held, keys, upstream, grad_query)
        held, earlier_grads = arriving[: len(passed_on)], arriving[len(passed_on) :]
        if earlier_grads:
            torch._foreach_add_(held_grads, earlier_grads)
        del arriving, earlier_grads
    if channel.size > 1:
        with channel.rotating(held_grads) as held_grads:  # The next rank is their owner.
            pass
    return _named_grads(problem, upstream, grad_query, *held_grads)


def _all_gather_forward(call: Call) -> Softmax:
    result = Softmax.before_any_key(call.problem)
    _attend(call, *_gather_keys(call), result)
    return result


def _all_gather_backward(call: Call, upstream: Upstream, _: bool) -> dict[str, Tensor]:
    """Gathers again: keeping every layer's whole keys until backward would undo the sharding."""
    channel, grad_query = call.channel, _zero_grad_query(call.problem)
    grads = [
        channel.reduce_scatter(_shards.split(grad, LENGTH_DIM, channel.size, balanced=True))
        for grad in _differentiate(call, *_gather_keys(call), upstream, grad_query)
    ]
    return _named_grads(call.problem, upstream, grad_query, *grads)


def _gather_keys(call: Call) -> tuple[list[Tensor], list[Span]]:
    held = [
        _shards.join(call.channel.all_gather(tensor), LENGTH_DIM, balanced=True)
        for tensor in (call.problem.key, call.problem.value)
    ]
    return held, [Span(0, 0, held[0].shape[LENGTH_DIM])]


def _key_spans(call: Call, owner: int) -> list[Span]:
    keys = call.problem.key.shape[LENGTH_DIM]
    return _shards.spans(owner, call.channel.size, keys, balanced=True)


def _visible_blocks(
    call: Call, held: Sequence[Tensor], key_spans: Sequence[Span]
) -> Iterator[tuple[Span, Span, Problem]]:
    """Pairs this rank's rows with the key and value that it holds now."""
    channel, problem = call.channel, call.problem
    own_rows, own_keys = problem.query.shape[LENGTH_DIM], problem.key.shape[LENGTH_DIM]
    if problem.mask is not None or own_rows % 2 or own_keys % 2:
        raise RuntimeError(f"{channel.operation} takes only even lengths, and no mask")
    if problem.bottom_right:
        problem = replace(problem, diagonal=problem.diagonal + (own_keys - own_rows) * channel.size)
    for rows in _shards.spans(channel.rank, channel.size, own_rows, balanced=True):
        for keys in key_spans:
            block = _blocks.cut_block(problem, rows, keys, *held)
            if block is not None:
                yield rows, keys, block


def _attend(call: Call, held: Sequence[Tensor], keys: Sequence[Span], result: Softmax) -> None:
    for rows, _, block in _visible_blocks(call, held, keys):
        result.rows(rows).absorb(_blocks.forward(call.backend, block))


def _differentiate(
    call: Call,
    held: Sequence[Tensor],
    key_spans: Sequence[Span],
    upstream: Upstream,
    grad_query: Tensor,
) -> list[Tensor]:
    """Adds to `grad_query`, and returns this rank's terms of the gradients of `held`."""
    grad_key, grad_value = (grad_query.new_zeros(tensor.shape) for tensor in held)
    for rows, keys, block in _visible_blocks(call, held, key_spans):
        totals = [
            rows.of_shard(grad_query, LENGTH_DIM),
            keys.of_shard(grad_key, LENGTH_DIM),
            keys.of_shard(grad_value, LENGTH_DIM),
        ]
        torch._foreach_add_(totals, _blocks.backward(call.backend, block, upstream.rows(rows)))
    return [grad_key, grad_value]


def _zero_grad_query(problem: Problem) -> Tensor:
    query = problem.query
    return empty_in_order_of(query, query.shape, accumulation_dtype(query.dtype)).zero_()


def _named_grads(problem: Problem, upstream: Upstream, *main: Tensor) -> dict[str, Tensor]:
    grads = dict(zip(("query", "key", "value"), main, strict=True))
    if problem.sinks is not None:
        grads["sinks"] = upstream.grad_of_sinks(problem.sinks)
    return grads


ring_forward = define_form("ring_attention", _ring_forward, _ring_backward)
all_gather_forward = define_form("all_gather_attention", _all_gather_forward, _all_gather_backward)
