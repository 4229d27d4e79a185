"""Attention over a sequence that `shard` has spread across the ranks."""

from typing import Any

from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.distributed import ProcessGroup

from sdpa._api.dense import attention_problem, check_option_names
from sdpa._core.checks import Shape
from sdpa._core.dropout import ensure_seed
from sdpa._core.formula import repeat_heads
from sdpa._core.layout import in_order_of
from sdpa._core.normalise import normalise, unfold
from sdpa._core.problem import Problem
from sdpa._dispatch.plan import BACKENDS, choose, observed
from sdpa.distributed._communication.arguments import check_multiple, check_plain, name_and_size
from sdpa.distributed._communication.collectives import all_to_all
from sdpa.distributed._communication.roll_call import refusing_together
from sdpa.distributed._sequence.all_gather import all_gather_forward
from sdpa.distributed._sequence.blocks import LENGTH_DIM
from sdpa.distributed._sequence.by_heads import HEAD_DIM, head_shard_forward
from sdpa.distributed._sequence.ring import ring_forward

Results = Tensor | tuple[Tensor, Tensor]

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
        problem, lead = _sharded_problem(query, key, value, options)
        heads = problem.query.shape[HEAD_DIM]
        check_multiple("the number of query heads (some for each rank)", heads, ranks)
        backend = choose_backend(problem)

    def by_heads(tensor: Tensor, role: str) -> Tensor:
        divisible, heads = _divisible_heads(tensor, ranks), tensor.shape[HEAD_DIM]
        return all_to_all(divisible, *_HEADS, *_LENGTH, group_name, ranks, role, heads)

    def by_length(tensor: Tensor, role: str) -> Tensor:
        return all_to_all(tensor, *_LENGTH, *_HEADS, group_name, ranks, role)

    own_query = problem.query
    problem.query = by_heads(problem.query, "query")
    problem.key, problem.value = by_heads(problem.key, "key"), by_heads(problem.value, "value")
    out, lse = run_form(head_shard_forward, group_name, backend, problem)
    out = in_order_of(own_query, by_length(out, "out" if lse is None else "out with return_lse"))
    lse = None if lse is None else by_length(lse, "lse")
    return as_returned(out, lse, lead)


def checked_problem(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> tuple[Problem, Shape | None]:
    """The normalised problem, and what `normalise` returned."""
    check_option_names(options)
    given = {name: option for name, option in options.items() if isinstance(option, Tensor)}
    check_plain(query=query, key=key, value=value, **given)
    problem = attention_problem(query, key, value, **options)
    lead = normalise(problem)
    if problem.alibi_slopes is not None and problem.alibi_slopes.requires_grad:
        raise RuntimeError("alibi_slopes must not require grad across ranks: detach them")
    return problem, lead


def choose_backend(problem: Problem) -> str:
    """The dispatcher's choice for a part of `problem`, whose results must come with their LSE."""
    return_lse, problem.return_lse = problem.return_lse, True
    name = choose(problem).name
    problem.return_lse = return_lse
    return name


def run_form(
    forward: CustomOpDef, group_name: str, backend: str, problem: Problem
) -> tuple[Tensor, Tensor | None]:
    # Always: a compiled or exported graph cannot know whether a backward will follow.
    problem.for_backward = True
    if problem.dropout_p:
        ensure_seed(problem)  # Every rank draws, which keeps equally seeded generators in step.
    return run_operator(forward, group_name, backend, problem)


def run_operator(
    forward: CustomOpDef, group_name: str, backend: str, problem: Problem
) -> tuple[Tensor, Tensor | None]:
    def run(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        return forward(group_name, backend, *problem.arguments())

    out, row_max, row_sum = observed(run, BACKENDS[backend], problem, "across ranks")
    return out, row_max + row_sum.log() if problem.return_lse else None


def as_returned(out: Tensor, lse: Tensor | None, lead: Shape | None) -> Results:
    if lead is not None:
        out, lse = unfold((out, lse), lead)
    return out if lse is None else (out, lse)


def _keeping_rows(
    name: str,
    forward: CustomOpDef,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: ProcessGroup | None,
    options: dict[str, Any],
) -> Results:
    group_name, _ = name_and_size(group)
    with refusing_together(name, group_name, query):
        problem, lead = _sharded_problem(query, key, value, options)
        backend = choose_backend(problem)
    return as_returned(*run_form(forward, group_name, backend, problem), lead)


def _sharded_problem(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> tuple[Problem, Shape | None]:
    if options.get("mask") is not None:
        raise RuntimeError("mask must be None over a sharded sequence: use causal and window")
    problem, lead = checked_problem(query, key, value, options)
    check_multiple("the length of query (two chunks)", problem.query.shape[LENGTH_DIM], 2)
    check_multiple("the length of key (two chunks)", problem.key.shape[LENGTH_DIM], 2)
    return problem, lead


def _divisible_heads(tensor: Tensor, ranks: int) -> Tensor:
    """Repeats grouped heads just enough that each rank gets those that its query heads read."""
    heads = own = tensor.shape[HEAD_DIM]
    while heads % ranks != 0:  # `math.lcm` does not trace with symbolic sizes.
        heads = heads + own
    return repeat_heads(tensor, heads)
