"""The way of a call that has a `score_mod` or a `block_mask`, eager or under `torch.compile`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sdpa._backends.kernel import KernelBackend
from sdpa._compat.lifting import Lifted, lift, opaque_to_dynamo, restored
from sdpa._core.binding import read_block_mask
from sdpa._core.formula import largest_scores
from sdpa._core.function_formula import GatheringMode
from sdpa._core.functions import Blocks
from sdpa._core.problem import Problem, Result, accumulation_dtype
from sdpa._dispatch.forcing import backend, forced_name
from sdpa._dispatch.plan import plan

Function = Callable[..., Any]


def attend_with_functions(problem: Problem, return_max: bool = False) -> tuple[Tensor, ...]:
    """`out`, then the LSE if the problem asks for it, then each row's largest score if asked."""
    if not torch.compiler.is_dynamo_compiling():
        return _attend(problem, return_max)
    query, score_mod, blocks = problem.query, None, None
    if problem.score_mod is not None:
        score = _stand_in_for_score(problem)
        score_mod = lift(problem.score_mod, [score, *_indices(query)], GatheringMode)
    if problem.block_mask is not None:
        *lists, mask_mod = read_block_mask(problem.block_mask)
        blocks = [*lists, lift_mask(mask_mod, query)]
    flags = problem.return_lse, return_max
    return _attend_in_graph(problem.arguments(), score_mod, blocks, *flags, forced_name())


def lift_mask(mask_mod: Function, like: Tensor) -> Lifted:
    return lift(mask_mod, _indices(like), GatheringMode)


def _stand_in_for_score(problem: Problem) -> Tensor:
    """It requires grad if the scores do. Otherwise Dynamo would drop a custom backward."""
    sources = [problem.query, problem.key, problem.alibi_slopes]
    zeros = [each[..., :0].sum() for each in sources if isinstance(each, Tensor)]
    return sum(zeros[1:], zeros[0]).to(accumulation_dtype(problem.query.dtype))


def _indices(like: Tensor) -> list[Tensor]:
    return [like.new_zeros((), dtype=torch.int64) for _ in range(4)]


@opaque_to_dynamo
def _attend_in_graph(
    arguments: tuple[Any, ...],
    score_mod: Lifted | None,
    blocks: list[Any] | None,
    return_lse: bool,
    return_max: bool,
    forced: str | None,
) -> tuple[Tensor, ...]:
    problem = Problem(*arguments)
    problem.return_lse, problem.score_mod = return_lse, restored(score_mod)
    if blocks is not None:
        problem.block_mask = Blocks(*blocks[:-1], restored(blocks[-1]))  # type: ignore[call-arg]
    forcing: AbstractContextManager[None] = nullcontext() if forced is None else backend(forced)
    with forcing:
        return _attend(problem, return_max)


@opaque_to_dynamo  # After a graph break, Dynamo would go on to compile the tracer.
def _attend(problem: Problem, return_max: bool) -> tuple[Tensor, ...]:
    if not return_max:
        return tuple([each for each in plan(problem).run() if each is not None])
    return_lse, problem.return_lse = problem.return_lse, True
    planned, largest = plan(problem, may_split=False), []

    def run(problem: Problem) -> Result:
        if not isinstance(planned.backend, KernelBackend):
            largest.append(largest_scores(problem))
            return planned.backend.run(problem)
        out, row_max, row_sum = planned.backend.forward(problem)
        largest.append(row_max.detach())
        return out, row_max + row_sum.log()

    out, lse = planned.run(run)
    assert lse is not None
    return (out, lse, *largest) if return_lse else (out, *largest)
