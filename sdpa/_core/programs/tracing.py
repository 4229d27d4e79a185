"""Runs a function once on stand-ins, which gives its program.

That takes well under a millisecond, so every call traces anew: a function's identity says nothing
about the tensors and numbers that it will find.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch

from sdpa._core.programs import casts, real_functions, reductions  # noqa: F401  Fill the tables.
from sdpa._core.programs.builder import Builder, InexpressibleError, Operands
from sdpa._core.programs.faults import with_fault
from sdpa._core.programs.format import INDICES, MOST_INSTRUCTIONS, Instruction, Op, Program
from sdpa._core.programs.type_tests import check_answered
from sdpa._core.programs.values import Array, BranchError, Traced, Value, as_value, frozen

# It leaves room for the test of faults, and for the gradient.
MOST_OPERATIONS = MOST_INSTRUCTIONS // 16

Words = tuple[int, ...]
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class StandInError(InexpressibleError):
    """A function raised an error of its own while it was traced."""


def trace_score(score_mod: Callable[..., Any], dtype: torch.dtype, operands: Operands) -> Words:
    """Empty for a function that changes nothing."""
    builder = Builder((), operands, learns=True)
    score = builder.add(Instruction(Op.SCORE, dtype))
    result = as_value(builder, _run("score_mod", score_mod, builder, score), dtype)
    return () if result.at == score else _words(tuple(builder.instructions), result.at)


def trace_mask(mask_mod: Callable[..., Any], operands: Operands) -> Words:
    builder = Builder((), operands)
    result = _run("mask_mod", mask_mod, builder)
    given = result.dtype if isinstance(result, Traced) else type(result)
    if given not in (torch.bool, bool, torch.SymBool):
        raise RuntimeError(f"mask_mod must return a boolean, got {given}")
    shown = as_value(builder, result, torch.bool)
    return _words(tuple(builder.instructions), shown.at)


def _run(name: str, function: Callable[..., Any], builder: Builder, *first: int) -> Any:
    if not callable(function):
        raise RuntimeError(f"{name} must be a function, got {type(function).__name__}")
    inputs = [*first, *[builder.add(Instruction(op, torch.int64)) for op in INDICES]]
    try:
        with _modes_for_tracing():
            result = function(*[Value(builder, at) for at in inputs])
    except (InexpressibleError, BranchError):
        raise
    except Exception as error:
        # Perhaps something took a stand-in for no tensor. A try on tensors will tell.
        raise StandInError(f"what raised {type(error).__name__}: {error}") from error
    check_answered(builder)
    assert builder.operands is not None
    builder.operands.check_unchanged()
    result = frozen(builder, result)
    while isinstance(result, Array) and result.length == 1:
        result = result.element(0)
    if not isinstance(result, (Value, *_NUMBERS)):
        got = f"shape {tuple(result.shape)}" if isinstance(result, Array) else type(result).__name__
        raise RuntimeError(f"{name} must return one number for each score, got {got}")
    return result


@contextmanager
def _modes_for_tracing() -> Iterator[None]:
    records_grad = torch.is_grad_enabled()
    # Outside inference mode, the tensors that a function makes count their changes.
    counting = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    # In compiled code, a no_grad block that is left by an error does not restore the mode.
    with counting, torch.set_grad_enabled(records_grad):
        yield


@lru_cache(maxsize=256)
def _words(instructions: tuple[Instruction, ...], result: int) -> Words:
    program = Program(instructions, result).pruned()
    if len(program.instructions) > MOST_OPERATIONS:
        raise InexpressibleError(f"over {MOST_OPERATIONS} operations")
    return with_fault(program).words()
