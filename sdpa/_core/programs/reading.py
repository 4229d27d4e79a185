"""From words to a checked program. csrc/cpu/programs/reading.cpp has the same rules."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sdpa._core.programs.format import (
    ARITHMETIC,
    COMPARISONS,
    DTYPES,
    HEADER_WORDS,
    INDICES,
    INSTRUCTION_WORDS,
    MOST_CAPTURE_DIMS,
    MOST_CAPTURES,
    MOST_INSTRUCTIONS,
    NONE,
    PLACES,
    VERSION,
    Instruction,
    Op,
    Program,
    arithmetic_dtype,
)

Role = Literal["score", "mask", "gradient"]


class _Setting(NamedTuple):
    """All that the rules ask about the rest of the call."""

    role: Role
    score_dtype: torch.dtype
    integers: int
    captures: tuple[tuple[torch.dtype, int], ...]  # Each one's dtype and number of dimensions.


def read_program(
    words: Sequence[int],
    role: Role,
    score_dtype: torch.dtype,
    integers: Sequence[int],
    captures: Sequence[Tensor],
) -> Program:
    if len(words) > HEADER_WORDS + INSTRUCTION_WORDS * MOST_INSTRUCTIONS:
        raise RuntimeError(f"{role}_program has more than {MOST_INSTRUCTIONS} instructions")
    if len(captures) > MOST_CAPTURES or any(each.dim() > MOST_CAPTURE_DIMS for each in captures):
        raise RuntimeError(
            f"captures must be at most {MOST_CAPTURES} tensors of at most {MOST_CAPTURE_DIMS} "
            "dimensions"
        )
    kinds = tuple([(each.dtype, each.dim()) for each in captures])
    return _read(tuple(words), _Setting(role, score_dtype, len(integers), kinds))


@lru_cache(maxsize=256)
def _read(words: tuple[int, ...], setting: _Setting) -> Program:
    name = f"{setting.role}_program"
    if words and words[0] != VERSION:
        raise RuntimeError(f"{name} has format version {words[0]}, but this sdpa reads {VERSION}")
    if len(words) < HEADER_WORDS or (len(words) - HEADER_WORDS) % INSTRUCTION_WORDS:
        raise RuntimeError(f"{name} is cut short at {len(words)} words")
    checker = _Checker(setting)
    for at, first in enumerate(range(HEADER_WORDS, len(words), INSTRUCTION_WORDS)):
        if not checker.take(*words[first : first + INSTRUCTION_WORDS]):
            raise RuntimeError(f"{name} is malformed at instruction {at}")
    _, result, fault = words[:HEADER_WORDS]
    wanted = torch.bool if setting.role == "mask" else setting.score_dtype
    if checker.value(result) != wanted or (fault != NONE and checker.value(fault) != torch.bool):
        raise RuntimeError(f"{name} has a result or a fault of the wrong type")
    return Program(tuple(checker.instructions), result, fault)


class _Checker:
    def __init__(self, setting: _Setting) -> None:
        self.instructions: list[Instruction] = []
        self._setting = setting
        self._dims_left: dict[int, int] = {}  # Of each place.

    def take(self, code: int, dtype: int, a: int, b: int, c: int) -> bool:
        if not (0 <= code < len(Op) and 0 <= dtype < len(DTYPES)):
            return False
        instruction = Instruction(Op(code), DTYPES[dtype], a, b, c)
        if not self._is_sound(instruction):
            return False
        if instruction.op in PLACES:
            is_whole = instruction.op == Op.CAPTURE
            left = self._setting.captures[a][1] if is_whole else self._dims_left[a] - 1
            self._dims_left[len(self.instructions)] = left
        self.instructions.append(instruction)
        return True

    def value(self, at: int) -> torch.dtype | None:
        """The dtype of an earlier instruction, if it gives a value."""
        if not 0 <= at < len(self.instructions):
            return None
        op, dtype = self.instructions[at][:2]
        return None if op in (*PLACES, Op.ACCUMULATE) else dtype

    def _is_sound(self, instruction: Instruction) -> bool:
        op, dtype, a, b, c = instruction
        role, score_dtype, integers, captures = self._setting
        if op in ARITHMETIC:
            given = self.value(a)
            is_alike = all(self.value(each) == given for each in instruction.operands)
            result = torch.bool if op in COMPARISONS else given
            return is_alike and given in ARITHMETIC[op].dtypes and dtype == result
        left = self._dims_left.get(a)
        element = None if left is None else self.instructions[a].dtype
        match op:
            case Op.SCORE:
                return role != "mask" and dtype == score_dtype
            case Op.GRAD:
                return role == "gradient" and dtype == score_dtype
            case Op.CONSTANT:
                return dtype == arithmetic_dtype(dtype) and (dtype != torch.bool or a in (0, 1))
            case Op.INTEGER:
                return dtype == torch.int64 and 0 <= a < integers
            case Op.CAPTURE:
                return 0 <= a < len(captures) and dtype == captures[a][0]
            case Op.INDEX:
                return dtype == element and left != 0 and self.value(b) == torch.int64
            case Op.IN_RANGE:
                return dtype == torch.bool and left is not None
            case Op.LOAD:
                return dtype == element and left == 0
            case Op.ACCUMULATE:
                is_real = element is not None and element.is_floating_point and left == 0
                is_typed = element is not None and dtype == arithmetic_dtype(element)
                return role == "gradient" and is_real and is_typed and self.value(b) == dtype
            case Op.CAST:
                return self.value(a) is not None
            case Op.DETACH:
                return self.value(a) == dtype
            case Op.WHERE:
                return self.value(a) == torch.bool and self.value(b) == self.value(c) == dtype
        return op in INDICES and dtype == torch.int64
