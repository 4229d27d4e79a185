"""The one flat tuple in which translated programs get their captured tensors and their numbers.

It holds each capture's pointer, sizes and strides, and then the numbers, in words of 32 bits.
"""

import ctypes
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._kernels.variants import constant

_MOST_WORDS = 64  # Each takes a register. Further numbers are compiled in.
# By a number's Triton dtype: its format for `struct`, and the integers of its size.
_FORMATS = {
    "tl.int32": ("i", "tl.int32"),
    "tl.int64": ("q", "tl.int64"),
    "tl.float32": ("f", "tl.int32"),
    "tl.float64": ("d", "tl.int64"),
}


class CaptureKind(NamedTuple):
    dims: int
    offset_dtype: str  # It holds any offset into the tensor, or into its gradient.


def kind_of(capture: Tensor) -> CaptureKind:
    steps = zip(capture.shape, capture.stride(), strict=True)
    farthest = max(capture.numel(), sum((size - 1) * stride for size, stride in steps))
    return CaptureKind(capture.dim(), "tl.int32" if farthest < 2**31 else "tl.int64")


def pack(captures: Sequence[Tensor], words: Sequence[int]) -> tuple[Any, ...] | None:
    operands: list[Any] = []
    for capture in captures:
        data = capture.view(torch.uint8) if capture.dtype == torch.bool else capture
        strides = [constant(1) if stride == 1 else stride for stride in capture.stride()]
        operands += [data, *capture.shape, *strides]
    return (*operands, *words) or None


class OperandLayout:
    """Gives the expressions that read the tuple, and collects the `words` to `pack` into it."""

    def __init__(self, captures: Sequence[CaptureKind]) -> None:
        self.captures = captures
        self.words: list[int] = []
        self._starts = [0, *accumulate(1 + 2 * each.dims for each in captures)]
        self._numbers: dict[tuple[str, int], str] = {}

    def data(self, capture: int) -> str:
        return f"operands[{self._starts[capture]}]"

    def size(self, capture: int, dim: int) -> str:
        return f"operands[{self._starts[capture] + 1 + dim}]"

    def stride(self, capture: int, dim: int) -> str:
        return self.size(capture, self.captures[capture].dims + dim)

    def number(self, number: float, dtype: str) -> str:
        """Equal numbers share words, so the compiler can merge what two programs both compute."""
        known = dtype, _bits(number, dtype)
        if known not in self._numbers:
            if len(self.words) >= _MOST_WORDS:
                return literal(number, dtype)
            bits = self._word(known[1])
            if _FORMATS[dtype][1] == "tl.int64":
                high = self._word(known[1] >> 32)
                bits = f"({high}.to(tl.int64) << 32 | {bits}.to(tl.int64))"
            self._numbers[known] = f"{bits}.to({dtype}, bitcast=True)"
        return self._numbers[known]

    def _word(self, bits: int) -> str:
        self.words.append(as_int32(bits))
        return f"operands[{self._starts[-1] + len(self.words) - 1}].to(tl.uint32)"


def as_int32(number: int) -> int:
    """The same modulo 2^32. A longer number would compile another kernel."""
    return (number + 2**31) % 2**32 - 2**31


def literal(number: float, dtype: str) -> str:
    """By its bits, which keep the sign of a zero."""
    return f"tl.full((), {_bits(number, dtype)}, {_FORMATS[dtype][1]}).to({dtype}, bitcast=True)"


def _bits(number: float, dtype: str) -> int:
    if dtype == "tl.float32":  # `struct` refuses what rounds to infinity.
        number = ctypes.c_float(number).value
    return int.from_bytes(struct.pack(f"<{_FORMATS[dtype][0]}", number), "little", signed=True)
