"""Keeps a problem on an autograd node: its tensors where hooks see them, and the rest beside."""

from operator import attrgetter
from typing import Any

from torch import Tensor

from sdpa._core.broadcasts import snapshot
from sdpa._core.functions import BLOCK_LISTS
from sdpa._core.options import NAMES, TENSORS
from sdpa._core.problem import Problem

_TENSORS = [each.name for each in TENSORS]
_SCALARS = [name for name in NAMES if name not in _TENSORS]
_IN_SCHEMA_ORDER = [[*_TENSORS, *_SCALARS].index(name) for name in NAMES]
_read_tensors, _read_scalars = attrgetter(*_TENSORS), attrgetter(*_SCALARS)


def save(ctx: Any, problem: Problem, *others: Tensor | None) -> None:
    functions, tensors = problem.functions, (*others, *_read_tensors(problem))
    ctx.functions = functions and functions.with_tensors([None] * len(BLOCK_LISTS))
    ctx.scalars, ctx.count = _read_scalars(problem), len(others)
    # Models cache masks and offsets during validation, and autograd cannot save those.
    saved = [
        snapshot(each) if each is not None and each.is_inference() else each
        for each in (tensors if functions is None else (*tensors, *functions.tensors()))
    ]
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)
    ctx.set_materialize_grads(False)


def load(ctx: Any) -> tuple[Problem, tuple[Any, ...]]:
    """The problem and the other tensors."""
    saved, end = ctx.saved_tensors, ctx.count + len(_TENSORS)
    arguments = [*saved[ctx.count : end], *ctx.scalars]
    problem = Problem(*[arguments[at] for at in _IN_SCHEMA_ORDER])
    if ctx.functions is not None:
        problem.functions = ctx.functions.with_tensors(saved[end:])
    return problem, saved[: ctx.count]
