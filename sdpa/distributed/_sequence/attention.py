"""Attention over a sequence that `shard` has spread across the ranks."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from sdpa._compat.operators import Operator
from sdpa._core.formula import repeat_heads
from sdpa._core.layout import in_order_of
from sdpa._core.problem import Problem, Result
from sdpa._core.softmax import LENGTH_DIM
from sdpa._dispatch.plan import Plan
from sdpa.distributed._communication.arguments import check_multiple, name_and_size
from sdpa.distributed._communication.collectives import all_to_all
from sdpa.distributed._communication.roll_call import refusing_together
from sdpa.distributed._sequence.all_gather import all_gather_forward
from sdpa.distributed._sequence.by_heads import HEAD_DIM, head_shard_forward
from sdpa.distributed._sequence.planning import (
    Results,
    call_form,
    plan_across_ranks,
    run_across_ranks,
)
from sdpa.distributed._sequence.ring import ring_forward

# A dimension, and whether its shards are balanced.
_HEADS, _LENGTH = (HEAD_DIM, False), (LENGTH_DIM, True)


def ring_attention(
    query: Tensor, key: Tensor, value: Tensor, *, group: ProcessGroup | None = None, **options: Any
) -> Results:
    """This rank's shard of `sdpa.attention` over the whole sequence, from its shards of the inputs.

    Keys and values travel round the ring of ranks while the previous ones are used, so a rank holds
    only a few shards at a time. It takes every option but `mask`.
    """
    return _keeping_rows("ring_attention", ring_forward, query, key, value, group, options)


def all_gather_attention(
    query: Tensor, key: Tensor, value: Tensor, *, group: ProcessGroup | None = None, **options: Any
) -> Results:
    """Like `ring_attention`, but each rank gathers all keys and values at once."""
    name = "all_gather_attention"
    return _keeping_rows(name, all_gather_forward, query, key, value, group, options)


def all_to_all_attention(
    query: Tensor, key: Tensor, value: Tensor, *, group: ProcessGroup | None = None, **options: Any
) -> Results:
    """Like `ring_attention`, but ranks trade their shards of the length for shards of the heads.

    The number of ranks must divide the query's heads.
    """
    group_name, ranks = name_and_size(group)
    with refusing_together("all_to_all_attention", group_name, query):
        planned = _plan_sharded(query, key, value, options)
        heads = planned.folded.problem.query.shape[HEAD_DIM]
        check_multiple("the number of query heads (some for each rank)", heads, ranks)

    def by_heads(tensor: Tensor, role: str) -> Tensor:
        divisible, heads = _divisible_heads(tensor, ranks), tensor.shape[HEAD_DIM]
        return all_to_all(divisible, *_HEADS, *_LENGTH, group_name, ranks, role, heads)

    def by_length(tensor: Tensor, role: str) -> Tensor:
        return all_to_all(tensor, *_LENGTH, *_HEADS, group_name, ranks, role)

    def run(problem: Problem) -> Result:
        own_query = problem.query
        problem.query = by_heads(problem.query, "query")
        problem.key, problem.value = by_heads(problem.key, "key"), by_heads(problem.value, "value")
        out, lse = call_form(head_shard_forward, group_name, planned.backend, problem)
        out = in_order_of(
            own_query, by_length(out, "out" if lse is None else "out with return_lse")
        )
        return out, None if lse is None else by_length(lse, "lse")

    return run_across_ranks(planned, run)


def _keeping_rows(
    name: str,
    forward: Operator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: ProcessGroup | None,
    options: dict[str, Any],
) -> Results:
    group_name, _ = name_and_size(group)
    with refusing_together(name, group_name, query):
        planned = _plan_sharded(query, key, value, options)
    return run_across_ranks(planned, partial(call_form, forward, group_name, planned.backend))


def _plan_sharded(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Plan:
    if options.get("mask") is not None:
        raise RuntimeError("mask must be None over a sharded sequence: use causal and window")
    planned = plan_across_ranks(query, key, value, options)
    problem = planned.folded.problem
    check_multiple("the length of query (two chunks)", problem.query.shape[LENGTH_DIM], 2)
    check_multiple("the length of key (two chunks)", problem.key.shape[LENGTH_DIM], 2)
    return planned


def _divisible_heads(tensor: Tensor, ranks: int) -> Tensor:
    """Repeats grouped heads just enough that each rank gets those that its query heads read."""
    heads = own = tensor.shape[HEAD_DIM]
    while heads % ranks != 0:  # `math.lcm` does not trace with symbolic sizes.
        heads = heads + own
    return repeat_heads(tensor, heads)
