"""Collects a program's instructions, and what it takes from the call."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.modes import changes_so_far
from sdpa._core.programs.format import (
    DTYPES,
    MOST_CAPTURE_DIMS,
    MOST_CAPTURES,
    NONE,
    Instruction,
    Op,
    Program,
)


class InexpressibleError(Exception):
    """A function uses something that no program can. Its argument names that."""


class Operands:
    """The captured tensors and symbolic integers, which all programs of a call share."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.captures: list[Tensor] = []
        self.integers: list[Any] = []
        self._numbers: dict[tuple[int, bool], int] = {}
        # Holding the tensors also keeps others from taking their ids.
        self._changes_at_first_use: list[tuple[Tensor, int]] = []

    def number_of(self, tensor: Tensor, learns: bool) -> int:
        known = id(tensor), learns and tensor.requires_grad
        if known not in self._numbers:
            self._check(tensor)
            self._numbers[known] = len(self.captures)
            self._changes_at_first_use.append((tensor, changes_so_far(tensor)))
            captured = tensor.detach() if tensor.requires_grad and not learns else tensor
            self.captures.append(captured.to(self.device))
        return self._numbers[known]

    def check_unchanged(self) -> None:
        """The kernels read each tensor later, and would see only its last value."""
        if any(changes_so_far(tensor) != count for tensor, count in self._changes_at_first_use):
            raise InexpressibleError("a tensor that changes in place after its use")

    def _check(self, tensor: Tensor) -> None:
        if tensor.dtype not in DTYPES:
            raise InexpressibleError(f"a captured tensor of {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InexpressibleError("a captured tensor that is not dense")
        if tensor.dim() > MOST_CAPTURE_DIMS:
            raise InexpressibleError(f"a captured tensor of over {MOST_CAPTURE_DIMS} dimensions")
        if len(self.captures) == MOST_CAPTURES:
            raise InexpressibleError(f"over {MOST_CAPTURES} captured tensors")
        if tensor.device != self.device and not (tensor.is_cpu and tensor.dim() == 0):
            raise RuntimeError(
                f"a captured tensor must be on the query's {self.device}, got {tensor.device}"
            )


class Builder:
    """Equal instructions get one number."""

    def __init__(
        self,
        instructions: Iterable[Instruction] = (),
        operands: Operands | None = None,
        learns: bool = False,
    ) -> None:
        self.instructions = list(instructions)
        self.operands = operands
        self.learns = learns  # Whether the captured tensors may get gradients.
        self.records_grad = learns and torch.is_grad_enabled()
        self.open_questions: list[tuple[FrameType, int]] = []  # See type_tests.py.
        self._numbers = {each: at for at, each in enumerate(self.instructions)}

    def add(self, instruction: Instruction) -> int:
        at = self._numbers.setdefault(instruction, len(self.instructions))
        if at == len(self.instructions) or instruction.op == Op.ACCUMULATE:
            at = len(self.instructions)
            self.instructions.append(instruction)
        return at

    def program(self, result: int, fault: int = NONE) -> Program:
        return Program(tuple(self.instructions), result, fault).pruned()
