"""The instructions of a program, and the words in which operators take them.

Exported programs store those words, so the numbers here never change. docs/ops.md defines them,
and csrc/common/program.h mirrors them.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

VERSION = 1
MOST_INSTRUCTIONS = 1 << 15
MOST_CAPTURES = 64
MOST_CAPTURE_DIMS = 8
NONE = -1  # In the place of an instruction's number.

# By their numbers. Arithmetic takes only the first four: the others are loaded and cast.
DTYPES = (
    *(torch.bool, torch.int64, torch.float32, torch.float64),
    *(torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.int16, torch.int32),
)
HEADER_WORDS, INSTRUCTION_WORDS = 3, 5


class Op(IntEnum):
    SCORE = 0
    BATCH = 1
    HEAD = 2
    ROW = 3
    KEY = 4
    GRAD = 5  # Of the function's result. Only a gradient program has it.
    CONSTANT = 6  # `a` is the integer, or the bits of a float64.
    INTEGER = 7  # `a` numbers one of the operator's `integers`.
    # A *place* is a captured tensor with some of its leading indices.
    CAPTURE = 8  # `a` numbers one of the operator's `captures`.
    INDEX = 9
    IN_RANGE = 10
    LOAD = 11  # Any element at all, if the place is out of range.
    ACCUMULATE = 12  # Adds `b` to the gradient of place `a`, if that is in range.
    CAST = 13
    DETACH = 14
    WHERE = 15
    ADD = 16
    SUB = 17
    MUL = 18
    MIN = 19
    MAX = 20
    ABS = 21
    EQ = 22
    LT = 23
    LE = 24
    AND = 25
    OR = 26
    XOR = 27
    NOT = 28
    FLOOR_DIV = 29  # Any number at all, if `b` is zero. So is the remainder.
    REMAINDER = 30
    SHIFT_LEFT = 31
    SHIFT_RIGHT = 32
    DIV = 33
    POW = 34
    FMOD = 35
    ATAN2 = 36
    FLOOR = 37
    ROUND = 38
    SQRT = 39
    EXP = 40
    EXP2 = 41
    EXPM1 = 42
    LOG = 43
    LOG2 = 44
    LOG1P = 45
    TANH = 46
    SIGMOID = 47
    ERF = 48
    SIN = 49
    COS = 50


class Signature(NamedTuple):
    operands: int
    dtypes: tuple[torch.dtype, ...]  # All operands of an arithmetic instruction have one of these.


def _span(first: Op, last: Op, operands: int, dtypes: Sequence[torch.dtype]) -> dict[Op, Signature]:
    return {Op(code): Signature(operands, tuple(dtypes)) for code in range(first, last + 1)}


_BITS, _NUMBERS, _REALS = DTYPES[:2], DTYPES[1:4], DTYPES[2:4]
ARITHMETIC = {
    **_span(Op.ADD, Op.MAX, 2, _NUMBERS),
    Op.ABS: Signature(1, _NUMBERS),
    **_span(Op.EQ, Op.LE, 2, _NUMBERS),
    **_span(Op.AND, Op.XOR, 2, _BITS),
    Op.NOT: Signature(1, _BITS),
    **_span(Op.FLOOR_DIV, Op.SHIFT_RIGHT, 2, [torch.int64]),
    **_span(Op.DIV, Op.ATAN2, 2, _REALS),
    **_span(Op.FLOOR, Op.COS, 1, _REALS),
}
COMPARISONS = (Op.EQ, Op.LT, Op.LE)
INDICES = (Op.BATCH, Op.HEAD, Op.ROW, Op.KEY)
PLACES = (Op.CAPTURE, Op.INDEX)
OPERAND_COUNTS = {
    **dict.fromkeys(Op, 0),
    **dict.fromkeys([Op.IN_RANGE, Op.LOAD, Op.CAST, Op.DETACH], 1),
    **dict.fromkeys([Op.INDEX, Op.ACCUMULATE], 2),
    Op.WHERE: 3,
    **{op: signature.operands for op, signature in ARITHMETIC.items()},
}


class Instruction(NamedTuple):
    """Its operands are the numbers of earlier instructions."""

    op: Op
    dtype: torch.dtype
    a: int = 0
    b: int = 0
    c: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.a, self.b, self.c)[: OPERAND_COUNTS[self.op]]

    @property
    def constant(self) -> bool | int | float:
        if self.dtype.is_floating_point:
            return struct.unpack("d", struct.pack("q", self.a))[0]
        return bool(self.a) if self.dtype == torch.bool else self.a


class Program(NamedTuple):
    instructions: tuple[Instruction, ...]
    result: int
    fault: int = NONE  # True where the result rests on a bad index or a division by zero.

    def words(self) -> tuple[int, ...]:
        words = [VERSION, self.result, self.fault]
        for op, dtype, a, b, c in self.instructions:
            words += [int(op), DTYPES.index(dtype), a, b, c]
        return tuple(words)

    def capture_at(self, place: int) -> int:
        """The number of the captured tensor in which a place lies."""
        while self.instructions[place].op == Op.INDEX:
            place = self.instructions[place].a
        return self.instructions[place].a

    def accumulated(self) -> set[int]:
        """The captures whose gradients it adds to."""
        return {self.capture_at(each.a) for each in self.instructions if each.op == Op.ACCUMULATE}

    def pruned(self) -> "Program":
        """Without the instructions that nothing needs."""
        needed = {self.result, self.fault} - {NONE}
        for at in reversed(range(len(self.instructions))):
            instruction = self.instructions[at]
            if at in needed or instruction.op == Op.ACCUMULATE:
                needed.update([at, *instruction.operands])
        moved = {old: new for new, old in enumerate(sorted(needed))}

        def renumbered(instruction: Instruction) -> Instruction:
            operands = [moved[each] for each in instruction.operands]
            return Instruction(*instruction[:2], *operands) if operands else instruction

        kept = tuple([renumbered(self.instructions[at]) for at in moved])
        return Program(kept, moved[self.result], moved.get(self.fault, NONE))


def constant(number: bool | int | float, dtype: torch.dtype) -> Instruction:
    if dtype.is_floating_point:
        return Instruction(Op.CONSTANT, dtype, struct.unpack("q", struct.pack("d", number))[0])
    return Instruction(Op.CONSTANT, dtype, int(bool(number) if dtype == torch.bool else number))


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which instructions compute on values of `dtype`."""
    if dtype in DTYPES[:4]:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64
