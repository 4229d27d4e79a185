"""Where backward adds up a mask's gradient.

Atomic sums have no fixed order, so a repeatable gradient gives each score a cell of its own, and
adds the cells afterwards. Under a window of width `w`, a row sees `w` neighbouring keys, which
differ modulo `w`. So `w` cells for each row are enough, or likewise `w` for each key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._kernels.call import Call, View
from sdpa._kernels.describe import elements, over_scores
from sdpa._kernels.scores import mask_address, mask_width
from sdpa._kernels.sequences import Sequence
from sdpa._kernels.window import is_visible


class MaskGradient:
    """The cells of one call. Rows or keys wrap around at their period, if they have one."""

    def __init__(self, problem: Problem, mask: Tensor, is_repeatable: bool) -> None:
        self._problem, self._shape = problem, mask.shape
        self._row_period: int | None = None
        self._key_period: int | None = None
        batch, heads, rows, keys = scores = *problem.query.shape[:3], problem.key.shape[2]
        if not is_repeatable or self._shape == scores:
            self._cells = mask.new_zeros(self._shape, dtype=torch.float32)
            self._view = over_scores(self._cells, problem)
            return

        if UNBOUNDED not in (problem.window_left, problem.window_right):
            width = problem.window_left + problem.window_right + 1
            if self._shape[2] == 1 and self._shape[3] > 1:
                self._row_period = width if width < rows else None
            else:
                self._key_period = width if width < keys else None
        shape = batch, heads, self._row_period or rows, self._key_period or keys
        self._cells = mask.new_zeros(shape, dtype=torch.float32)
        self._view = elements(self._cells)

    def arguments(self) -> tuple[View, int | None, int | None]:
        """What `add_to_mask_gradient` takes after the call."""
        return self._view, self._row_period, self._key_period

    def total(self) -> Tensor:
        if self._key_period is None or self._shape[3] == 1:
            return self._cells.sum_to_size(self._shape)
        problem, (*_, rows, keys) = self._problem, self._shape
        wrapped = self._cells.sum_to_size(*self._shape[:3], self._key_period)
        total = wrapped[..., torch.arange(keys, device=wrapped.device) % self._key_period]
        diagonal = problem.diagonal + (keys - rows if problem.bottom_right else 0)
        return total.triu_(diagonal - problem.window_left).tril_(diagonal + problem.window_right)


@triton.jit
def add_to_mask_gradient(
    call: Call,
    cells: View,
    row_period: int | None,
    key_period: int | None,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    grad_scores: tl.tensor,
    ON_EDGE: tl.constexpr,
) -> None:
    wanted = (rows < sequence.rows) & (keys < mask_width(cells, sequence))
    if ON_EDGE:  # A hidden score has no cell of its own.
        wanted = wanted & is_visible(call, sequence, rows, keys)
    if row_period is not None:
        rows = rows % row_period
    if key_period is not None:
        keys = keys % key_period
    tl.atomic_add(
        mask_address(cells, sequence, head, rows, keys), grad_scores, wanted, sem="relaxed"
    )
