"""Adds to a program the test of whether its result rests on a bad index or a division by zero.

Loads and divisions are safe for any operands, so a backend needs this only where a score is seen.
"""

from functools import reduce
from operator import or_
from typing import Any

import torch

from sdpa._core.programs.builder import Builder
from sdpa._core.programs.format import NONE, Op, Program
from sdpa._core.programs.values import Value


def with_fault(program: Program) -> Program:
    builder = Builder(program.instructions)
    is_mask = program.instructions[program.result].dtype == torch.bool
    faults: list[Any] = []  # None where there can be none.
    for instruction in program.instructions:
        op, dtype, numbers = instruction.op, instruction.dtype, instruction.operands
        operands: list[Any] = [Value(builder, at) for at in numbers]
        causes = [faults[at] for at in numbers]
        if op == Op.LOAD and program.instructions[numbers[0]].op == Op.INDEX:
            causes.append(~operands[0].emit(Op.IN_RANGE, torch.bool))
        if op in (Op.FLOOR_DIV, Op.REMAINDER):
            causes.append(operands[1] == 0)
        causes = [cause for cause in causes if cause is not None]
        fault = reduce(or_, causes) if causes else None
        if fault is not None and is_mask and dtype == torch.bool and op in (Op.AND, Op.OR):
            # `false & x` hides and `true | x` shows, whatever went wrong in `x`.
            for operand, own_fault in zip(operands, [faults[at] for at in numbers], strict=True):
                leaves_open = operand if op == Op.AND else ~operand
                fault = fault & (leaves_open if own_fault is None else leaves_open | own_fault)
        faults.append(fault)
    fault = faults[program.result]
    return builder.program(program.result, NONE if fault is None else fault.at)
