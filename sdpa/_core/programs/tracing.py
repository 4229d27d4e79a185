"""Runs a function once on stand-ins, which gives its program.

That takes well under a millisecond, so every call traces anew: a function's identity says nothing
about the tensors and numbers that it will find.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sdpa._core.programs import arrays, operations  # noqa: F401  They fill in the tables.
from sdpa._core.programs.builder import Builder, InexpressibleError, Operands
from sdpa._core.programs.faults import with_fault
from sdpa._core.programs.format import INDICES, MOST_INSTRUCTIONS, Instruction, Op, Program
from sdpa._core.programs.values import Traced, Value, as_value

# It leaves room for the test of faults, and for the gradient.
MOST_OPERATIONS = MOST_INSTRUCTIONS // 16

Words = tuple[int, ...]


def trace_score(score_mod: Callable[..., Any], dtype: torch.dtype, operands: Operands) -> Words:
    """Empty for a function that changes nothing."""
    builder = Builder((), operands, torch.is_grad_enabled())
    score = builder.add(Instruction(Op.SCORE, dtype))
    result = as_value(builder, _run("score_mod", score_mod, builder, score), dtype)
    return () if result.at == score else _words(builder.program(result.at))


def trace_mask(mask_mod: Callable[..., Any], operands: Operands) -> Words:
    builder = Builder((), operands)
    result = _run("mask_mod", mask_mod, builder)
    given = result.dtype if isinstance(result, (Traced, Tensor)) else type(result)
    if given not in (torch.bool, bool, torch.SymBool):
        raise RuntimeError(f"mask_mod must return a boolean, got {given}")
    return _words(builder.program(as_value(builder, result, torch.bool).at))


def _run(name: str, function: Callable[..., Any], builder: Builder, *first: int) -> Any:
    if not callable(function):
        raise RuntimeError(f"{name} must be a function, got {type(function).__name__}")
    inputs = [*first, *[builder.add(Instruction(op, torch.int64)) for op in INDICES]]
    try:
        result = function(*[Value(builder, at) for at in inputs])
    except (TypeError, AttributeError) as error:
        # Something took a stand-in for no tensor. If tensors fail too, the formula will say so.
        raise InexpressibleError(f"what raised {type(error).__name__}: {error}") from error
    if result is None or getattr(result, "ndim", 0) > 0:
        got = "None" if result is None else f"shape {tuple(result.shape)}"
        raise RuntimeError(f"{name} must return one number for each score, got {got}")
    return result


@lru_cache(maxsize=256)
def _words(program: Program) -> Words:
    if len(program.instructions) > MOST_OPERATIONS:
        raise InexpressibleError(f"over {MOST_OPERATIONS} operations")
    return with_fault(program).words()
