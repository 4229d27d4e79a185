"""A score program's gradient program, by reverse accumulation."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from sdpa._core.programs.builder import Builder
from sdpa._core.programs.format import Instruction, Op, Program, arithmetic_dtype
from sdpa._core.programs.operations import where
from sdpa._core.programs.values import Value, as_value


def _share(grad: Any, wins: Any, ties: Any) -> Any:
    return where(wins, grad, where(ties, grad * 0.5, 0))


def _angle_slopes(grad: Any, y: Any, x: Any) -> tuple[Any, Any]:
    square = x * x + y * y
    scaled = where(square == 0, 0, grad / square)
    return scaled * x, -scaled * y


# From the result's gradient `g`, the result `y` and the operands, to each operand's gradient.
_RULES: dict[Op, Callable[..., tuple[Any, ...]]] = {
    Op.CAST: lambda g, y, a: (g,),
    Op.WHERE: lambda g, y, a, b, c: (None, where(a, g, 0), where(a, 0, g)),
    Op.ADD: lambda g, y, a, b: (g, g),
    Op.SUB: lambda g, y, a, b: (g, -g),
    Op.MUL: lambda g, y, a, b: (g * b, g * a),
    Op.MIN: lambda g, y, a, b: (_share(g, a < b, a == b), _share(g, b < a, a == b)),
    Op.MAX: lambda g, y, a, b: (_share(g, b < a, a == b), _share(g, a < b, a == b)),
    Op.ABS: lambda g, y, a: (where(a < 0, -g, where(a == 0, 0, g)),),
    Op.DIV: lambda g, y, a, b: (g / b, -(g / b) * y),
    Op.POW: lambda g, y, a, b: (
        where(b == 0, 0, g * b * a ** (b - 1)),
        where((a == 0) & (b >= 0), 0, g * y * a.log()),
    ),
    Op.FMOD: lambda g, y, a, b: (g, -g * ((a - y) / b).round()),
    Op.ATAN2: lambda g, y, a, b: _angle_slopes(g, a, b),
    Op.SQRT: lambda g, y, a: (g * 0.5 / y,),
    Op.EXP: lambda g, y, a: (g * y,),
    Op.EXP2: lambda g, y, a: (g * y * math.log(2),),
    Op.EXPM1: lambda g, y, a: (g * (y + 1),),
    Op.LOG: lambda g, y, a: (g / a,),
    Op.LOG2: lambda g, y, a: (g / (a * math.log(2)),),
    Op.LOG1P: lambda g, y, a: (g / (a + 1),),
    Op.TANH: lambda g, y, a: (g * (1 - y * y),),
    Op.SIGMOID: lambda g, y, a: (g * y * (1 - y),),
    Op.ERF: lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * (-a * a).exp(),),
    Op.SIN: lambda g, y, a: (g * a.cos(),),
    Op.COS: lambda g, y, a: (-g * a.sin(),),
}


@lru_cache(maxsize=256)
def gradient_program(program: Program, learned: frozenset[int]) -> Program:
    """Gives the score's gradient from the result's, and adds to those of the `learned` captures."""
    builder, varying = Builder(program.instructions), _varying(program, learned)
    dtype = program.instructions[program.result].dtype
    grads: dict[int, Any] = {
        program.result: Value(builder, builder.add(Instruction(Op.GRAD, dtype)))
    }
    grad_score = as_value(builder, 0, dtype)
    for at in sorted(varying, reverse=True):
        instruction, grad = program.instructions[at], grads.get(at)
        operands = [Value(builder, each) for each in instruction.operands]
        if grad is None:
            continue
        if instruction.op == Op.SCORE:
            grad_score = grad
        elif instruction.op == Op.LOAD:
            operands[0].emit(Op.ACCUMULATE, grad.dtype, grad)
        else:
            terms = _RULES[instruction.op](grad, Value(builder, at), *operands)
            for operand, term in zip(operands, terms, strict=True):
                if operand.at in varying:
                    term = term.cast(arithmetic_dtype(operand.dtype))
                    grads[operand.at] = grads[operand.at] + term if operand.at in grads else term
    return builder.program(grad_score.at)


def _varying(program: Program, learned: frozenset[int]) -> set[int]:
    """The instructions through which a wanted gradient flows."""
    varying: set[int] = set()
    for at, each in enumerate(program.instructions):
        is_learned = each.op == Op.LOAD and program.capture_at(each.a) in learned
        follows = each.op in _RULES and not varying.isdisjoint(each.operands)
        if each.dtype.is_floating_point and (each.op == Op.SCORE or is_learned or follows):
            varying.add(at)
    return varying
