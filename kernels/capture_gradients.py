"""Where backward adds up the gradients of captured tensors.

Any score may add to any element, so the sums are atomic, and in floating point their order would
show. Sums of integers have no order. So a repeatable gradient takes two passes: the first finds
each element's largest term, and the second adds the terms as whole fractions of that.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdpa._core.problem import Problem
from sdpa._core.programs.format import Op, Program, arithmetic_dtype

_ADD_FLOATS, _FIND_LARGEST, _ADD_INTEGERS = map(tl.constexpr, range(3))


class Cells(NamedTuple):
    """Each tuple has a contiguous tensor for each capture that learns."""

    sums: tuple[tl.tensor, ...]
    largest: tuple[tl.tensor, ...]  # The bits of float64 magnitudes, which sort alike.
    units: float  # What an element's largest term counts for.
    action: tl.constexpr


class CaptureGradients:
    """The cells of one call."""

    def __init__(self, problem: Problem, gradient: Program | None, is_repeatable: bool) -> None:
        self._problem, self._is_repeatable = problem, is_repeatable
        numbers = [] if gradient is None else sorted(gradient.accumulated())
        self._learned = {at: problem.captures()[at] for at in numbers}
        self._sums = tuple(
            each.new_zeros(
                each.shape, dtype=torch.int64 if is_repeatable else arithmetic_dtype(each.dtype)
            )
            for each in self._learned.values()
        )
        # Floats need none, but Triton 3.6 cannot compare a tuple that holds None.
        self._largest = tuple(map(torch.zeros_like, self._sums)) if is_repeatable else self._sums
        instructions = () if gradient is None else gradient.instructions
        per_score = sum(each.op == Op.ACCUMULATE for each in instructions)
        most_terms = per_score * math.prod(problem.query.shape[:3]) * problem.key.shape[2]
        self._units = 2.0 ** (62 - most_terms.bit_length())  # No sum overflows.

    def passes(self) -> list[Cells | None]:
        """What `add_to_capture_gradient` takes in each run over the scores."""
        if not self._learned:
            return [None]
        actions = (_FIND_LARGEST, _ADD_INTEGERS) if self._is_repeatable else (_ADD_FLOATS,)
        return [Cells(self._sums, self._largest, self._units, each) for each in actions]

    def totals(self) -> Iterator[Tensor]:
        """One for each capture. It is empty if the capture does not learn."""
        slots = {at: slot for slot, at in enumerate(self._learned)}
        for at, capture in enumerate(self._problem.captures()):
            if at not in slots:
                yield capture.new_empty(0, dtype=torch.float32)
            elif self._is_repeatable:
                unit = self._largest[slots[at]].view(torch.float64) / self._units
                yield (self._sums[slots[at]] * unit).to(arithmetic_dtype(capture.dtype))
            else:
                yield self._sums[slots[at]]


@triton.jit
def add_to_capture_gradient(
    cells: Cells, SLOT: tl.constexpr, offsets: tl.tensor, fits: tl.tensor, terms: tl.tensor
) -> None:
    """Terms are first summed along each axis of the tile that their `offsets` lack."""
    places = offsets + tl.zeros((1, 1), tl.int32)
    if places.shape[0] == 1:
        terms = tl.sum(terms, 0, keep_dims=True)
    if places.shape[1] == 1:
        terms = tl.sum(terms, 1, keep_dims=True)
    wanted = fits & (terms != 0)
    if cells.action == _ADD_FLOATS:
        tl.atomic_add(cells.sums[SLOT] + places, terms, wanted, sem="relaxed")
    elif cells.action == _FIND_LARGEST:
        magnitudes = tl.abs(terms.to(tl.float64)).to(tl.int64, bitcast=True)
        tl.atomic_max(cells.largest[SLOT] + places, magnitudes, wanted, sem="relaxed")
    else:
        largest = tl.load(cells.largest[SLOT] + places, wanted, other=0)
        shares = terms.to(tl.float64) / largest.to(tl.float64, bitcast=True)
        # A term that is not finite leaves its element's sum zero, and so its total NaN.
        counts = tl.floor(tl.where(shares == shares, shares, 0.0) * cells.units + 0.5)
        tl.atomic_add(cells.sums[SLOT] + places, counts.to(tl.int64), wanted, sem="relaxed")
