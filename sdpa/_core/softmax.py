"""Results over some of the keys: how they add up, and each part's share of a gradient."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa._core.layout import empty_in_order_of
from sdpa._core.problem import Problem, accumulation_dtype

LENGTH_DIM = 2


class Softmax(NamedTuple):
    """The forward operator's results."""

    out: Tensor
    row_max: Tensor
    row_sum: Tensor

    @staticmethod
    def before_any_key(problem: Problem) -> "Softmax":
        """Rows that have seen only their sinks, in the accumulation dtype."""
        query, dtype = problem.query, accumulation_dtype(problem.query.dtype)
        out = empty_in_order_of(query, (*query.shape[:3], problem.value.shape[3]), dtype).zero_()
        row_max = query.new_full(query.shape[:3], -math.inf, dtype=dtype)
        if problem.sinks is not None:
            row_max.copy_(problem.sinks[:, None])
        return Softmax(out, row_max, weight_of(row_max, row_max))

    def rows(self, first: int, count: int) -> "Softmax":
        return Softmax(*[tensor.narrow(LENGTH_DIM, first, count) for tensor in self])

    def absorb(self, part: "Softmax") -> None:
        """Becomes, in place, the result over its own keys and `part`'s."""
        row_max = torch.maximum(self.row_max, part.row_max)
        part_sum = part.row_sum * weight_of(part.row_max, row_max)
        self.row_sum.mul_(weight_of(self.row_max, row_max)).add_(part_sum)
        self.row_max.copy_(row_max)
        self.out.lerp_(part.out, share_of(part_sum, self.row_sum)[..., None])


class Upstream(NamedTuple):
    """What the backward operator takes besides the problem. The results are over all keys."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    row_max: Tensor
    row_sum: Tensor

    def rows(self, first: int, count: int) -> "Upstream":
        parts = [None if each is None else each.narrow(LENGTH_DIM, first, count) for each in self]
        return Upstream(*parts)  # type: ignore[arg-type]

    def weight_of_lse(self, lse: Tensor) -> Tensor:
        """What share of each row's weight lies with keys whose own LSE is `lse`."""
        return share_of(weight_of(lse, self.row_max), self.row_sum)

    def grad_of_denominator(self) -> Tensor:
        """The gradient of the log of each row's denominator."""
        dtype = self.row_max.dtype
        grad = -torch.linalg.vecdot(self.grad_out.to(dtype), self.out.to(dtype))
        return grad if self.grad_lse is None else grad + self.grad_lse

    def grad_of_sinks(self, sinks: Tensor) -> Tensor:
        return (self.weight_of_lse(sinks[:, None]) * self.grad_of_denominator()).sum((0, 2))


def weight_of(logit: Tensor, row_max: Tensor) -> Tensor:
    """`exp(logit - row_max)`, and zero in a row that has seen nothing."""
    return (logit - row_max.masked_fill(row_max == -math.inf, 0)).exp()


def share_of(part: Tensor, whole: Tensor) -> Tensor:
    return part / whole.masked_fill(whole == 0, 1)
