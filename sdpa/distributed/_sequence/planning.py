"""From the arguments of a distributed call to its operator."""

from typing import Any

from torch import Tensor

from sdpa._api.dense import attention_problem, check_option_names
from sdpa._backends.base import Backend
from sdpa._compat.operators import Operator
from sdpa._core.dropout import ensure_seed
from sdpa._core.problem import Problem, Result, Run
from sdpa._dispatch.plan import Plan, plan
from sdpa.distributed._communication.arguments import check_local

Results = Tensor | tuple[Tensor, Tensor]


def plan_across_ranks(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Plan:
    check_option_names(options)
    given = {name: option for name, option in options.items() if isinstance(option, Tensor)}
    check_local(query=query, key=key, value=value, **given)
    problem = attention_problem(query, key, value, **options)
    if isinstance(problem.alibi_slopes, Tensor) and problem.alibi_slopes.requires_grad:
        raise RuntimeError("alibi_slopes must not require grad across ranks: detach them")
    if problem.score_mod is not None or problem.block_mask is not None:
        raise RuntimeError("score_mod and block_mask must be None across ranks")
    if problem.has_scales():
        raise RuntimeError("key_scales and value_scales must be None across ranks")
    return plan_with_lse(problem)


def plan_with_lse(problem: Problem) -> Plan:
    """Partial results need their LSE, whether or not the caller wants it."""
    return_lse, problem.return_lse = problem.return_lse, True
    planned = plan(problem, may_split=False)  # Ranks whose strides differ would split differently.
    problem.return_lse = return_lse
    return planned


def run_across_ranks(planned: Plan, run: Run) -> Results:
    out, lse = planned.run(run, "across ranks")
    return out if lse is None else (out, lse)


def call_form(forward: Operator, group_name: str, backend: Backend, problem: Problem) -> Result:
    # Always: a compiled or exported graph cannot know whether a backward will follow.
    problem.for_backward = True
    if problem.dropout_p:
        ensure_seed(problem)  # Every rank draws, which keeps equally seeded generators in step.
    return call_operator(forward, group_name, backend, problem)


def call_operator(forward: Operator, group_name: str, backend: Backend, problem: Problem) -> Result:
    out, row_max, row_sum = forward(group_name, backend.name, *problem.arguments())
    return out, row_max + row_sum.log() if problem.return_lse else None
