"""Runs a program on whole tensors, for the formula. It defines what each instruction computes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._core.programs.format import INDICES, NONE, Op, Program

_SPELLED_OTHERWISE: dict[Op, Callable[..., Tensor]] = {
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
    Op.NOT: torch.bitwise_not,
    Op.FLOOR_DIV: lambda a, b: torch.where(b == -1, -a, a // _safe_divisor(b)),
    Op.REMAINDER: lambda a, b: a % _safe_divisor(b),
    Op.SHIFT_LEFT: torch.bitwise_left_shift,
    Op.SHIFT_RIGHT: torch.bitwise_right_shift,
}


class _Place(NamedTuple):
    tensor: Tensor
    indices: tuple[Tensor, ...]

    def in_range(self) -> Tensor:
        sized = zip(self.indices, self.tensor.shape, strict=False)
        tests = [(index >= -size) & (index < size) for index, size in sized]
        return reduce(torch.logical_and, tests, self.tensor.new_ones((), dtype=torch.bool))

    def load(self) -> Tensor:
        if not self.indices or self.tensor.numel() == 0:
            return self.tensor.sum().to(self.tensor.dtype)
        sized = zip(self.indices, self.tensor.shape, strict=True)
        return torch.ops.aten.index(self.tensor, [index % size for index, size in sized])


def evaluate(
    program: Program,
    integers: Sequence[int],
    captures: Sequence[Tensor],
    indices: Sequence[Tensor],
    scores: Tensor | None = None,
    visible: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result and the fault. `indices` are batch, head, row and key, shaped to broadcast.

    No gradient flows from a score that is not `visible`, even where a slope is infinite or NaN.
    """

    def source(value: Tensor) -> Tensor:
        if visible is None or not value.is_floating_point():
            return value
        return torch.where(visible, value, value.detach())

    values: list[Any] = []
    for instruction in program.instructions:
        op, dtype, a = instruction[:3]
        operands = [values[at] for at in instruction.operands]
        match op:
            case Op.SCORE:
                assert scores is not None
                value: Any = source(scores)
            case Op.CONSTANT | Op.INTEGER:
                number = integers[a] if op == Op.INTEGER else instruction.constant
                wide = torch.float64 if dtype.is_floating_point else dtype
                value = indices[0].new_full((), number, dtype=wide).to(dtype)
            case Op.CAPTURE:
                value = _Place(captures[a], ())
            case Op.INDEX:
                value = _Place(operands[0].tensor, (*operands[0].indices, operands[1]))
            case Op.IN_RANGE:
                value = operands[0].in_range()
            case Op.LOAD:
                value = source(operands[0].load())
            case Op.CAST:
                value = operands[0].to(dtype)
            case _ if op in INDICES:
                value = indices[INDICES.index(op)]
            case _:
                value = (_SPELLED_OTHERWISE.get(op) or getattr(torch, op.name.lower()))(*operands)
        values.append(value)
    return values[program.result], None if program.fault == NONE else values[program.fault]


def _safe_divisor(divisor: Tensor) -> Tensor:
    return torch.where((divisor == 0) | (divisor == -1), 1, divisor)
