"""How many bits a program's integers need. GPUs emulate int64, and most indices fit int32."""

from collections.abc import Sequence

import torch

from sdpa._core.programs.format import INDICES, Op, Program

_WIDEST = 64
_NARROW_DTYPES = {torch.bool: 2, torch.int8: 8, torch.uint8: 9, torch.int16: 16, torch.int32: 32}


def signed_bits(number: int) -> int:
    return max(number, ~number).bit_length() + 1


def integer_widths(
    program: Program, index_widths: Sequence[int], integers: Sequence[int]
) -> list[int]:
    """For each instruction, a number of bits that holds its value, sign included, at any score.

    A tile's padding may overflow them. Its values are thrown away, and its loads are still checked.
    """
    widths: list[int] = []
    for instruction in program.instructions:
        op, dtype, a, b, _ = instruction
        given = [widths[at] for at in instruction.operands]
        if dtype != torch.int64:
            widths.append(_NARROW_DTYPES.get(dtype, _WIDEST))
            continue
        match op:
            case Op.CONSTANT | Op.INTEGER:
                width = signed_bits(a if op == Op.CONSTANT else integers[a])
            case Op.BATCH | Op.HEAD | Op.ROW | Op.KEY:
                width = index_widths[INDICES.index(op)]
            case Op.CAST | Op.DETACH | Op.WHERE | Op.MIN | Op.MAX:
                width = max(given)
            case Op.AND | Op.OR | Op.XOR | Op.NOT:
                width = max(given)
            case Op.ADD | Op.SUB:
                width = max(given) + 1
            case Op.ABS | Op.FLOOR_DIV:  # The lowest number's opposite needs one more.
                width = given[0] + 1
            case Op.MUL:
                width = sum(given)
            case Op.REMAINDER:
                width = given[1]
            case Op.SHIFT_RIGHT:
                width = given[0]
            case Op.SHIFT_LEFT if program.instructions[b].op == Op.CONSTANT:
                width = given[0] + max(program.instructions[b].a, 0)
            case _:
                width = _WIDEST
        widths.append(min(width, _WIDEST))
    return widths
