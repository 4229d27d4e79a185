"""Folds any number of batch dimensions into the operators' one, without copying a broadcast.

Keys of batch `(2, 1)` under queries of batch `(2, 32)` have no single batch stride. Merging the two
dimensions would store them 32 times, so the problem is halved along the first instead: each half
is a view. Halving also bounds the gradient of shared keys, which a kernel writes once per entry.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from sdpa._core.broadcasts import is_expanded, may_unexpand, unexpanded
from sdpa._core.checks import Shape
from sdpa._core.jagged import Jagged
from sdpa._core.layout import in_order_of
from sdpa._core.options import TENSORS
from sdpa._core.problem import Problem, Result, Run
from sdpa._core.symbolic import always

# Up to these many bytes, one more call would cost more than it saves.
_LARGEST_COPY = 1 << 20
_LARGEST_GRADIENT = 1 << 23

# The tensors whose first axis is the batch, and how many axes follow it.
_BATCHED = {each.name: len(each.axes) - 1 for each in TENSORS if each.axes[:1] == ("batch",)}
_INPUTS = ("query", "key", "value")


@dataclass(slots=True)
class Whole:
    """One call of the operators. Its results take the shape `lead` if that is given."""

    problem: Problem
    lead: Shape | None

    def run(self, run: Run) -> Result:
        out, lse = run(self.problem)
        if self.lead is None:
            return out, lse
        out = out.view((*self.lead, *out.shape[2:]))
        return out, None if lse is None else lse.view((*self.lead, lse.shape[2]))


@dataclass(slots=True)
class Halves:
    """Two problems whose results join along `dim`. They differ only in their tensors."""

    first: "Folded"
    second: Problem
    # Put off until the first has run. Backward then sums each half's gradients before the next.
    fold_second: Callable[[Problem], "Folded"]
    dim: int
    query: Tensor  # Of both together.

    @property
    def problem(self) -> Problem:
        return self.first.problem

    def run(self, run: Run) -> Result:
        out, lse = self.first.run(run)
        self.second.seed = self.first.problem.seed  # One draw, as for a whole problem.
        other_out, other_lse = self.fold_second(self.second).run(run)
        out = torch.cat([out, other_out], self.dim)
        if out.dim() == 4:
            out = in_order_of(self.query, out)
        return out, None if lse is None or other_lse is None else torch.cat(
            [lse, other_lse], self.dim
        )


Folded = Whole | Halves | Jagged


def fold(problem: Problem, lead: Shape, may_split: bool) -> Folded:
    """`lead` is the checked `(..., heads)` to which the problem's tensors broadcast."""
    batch = lead[:-1] or (1,)
    slopes = problem.alibi_slopes
    if slopes is not None and len(batch) > 1 and slopes.shape[0] != 1:
        problem.alibi_slopes = slopes.unflatten(0, batch)
    for name, inner_dims in _BATCHED.items():
        tensor = getattr(problem, name)
        missing = 0 if tensor is None else len(batch) + inner_dims - tensor.dim()
        if missing:
            setattr(problem, name, tensor[(None,) * missing])
    return _fold(problem, lead, _LARGEST_COPY if may_split else None)


def wasted_bytes(tensor: Tensor, batch: Shape) -> int:
    """The size of the copy that `merge_batch` makes, if that copy repeats elements."""
    dims = len(batch)
    own = _distinct(tensor)
    steps = zip(batch, own.shape, own.stride(), strict=False)
    varies = [size != 1 and stride != 0 for whole, size, stride in steps if not always(whole == 1)]
    if len(varies) < 2 or not any(varies) or (all(varies) and not is_expanded(own)):
        return 0
    return math.prod(batch) * math.prod(own.shape[dims:]) * tensor.element_size()


def is_worth_splitting(tensor: Tensor, batch: Shape) -> bool:
    return always(wasted_bytes(tensor, batch) > _LARGEST_COPY)


def merge_batch(tensor: Tensor, batch: Shape) -> Tensor:
    """`tensor`, broadcast to `batch` along its first dimensions, and with those merged."""
    inner = tensor.shape[len(batch) :]
    if len(batch) == 1:
        return tensor if tensor.shape[0] == batch[0] else tensor.expand(*batch, *inner)
    own = _distinct(tensor)
    merged = own.expand(*batch, *[-1] * len(inner)).flatten(0, len(batch) - 1)
    return merged if own is tensor else merged.expand(-1, *inner)


def _distinct(tensor: Tensor) -> Tensor:
    return unexpanded(tensor) if is_expanded(tensor) and may_unexpand(tensor) else tensor


def _fold(problem: Problem, lead: Shape, allowance: int | None) -> Folded:
    batch, heads = lead[:-1] or (1,), lead[-1] if lead else 1
    if allowance is not None and len(lead) > 1 and _should_split(problem, lead, allowance):
        return _halve(problem, lead, allowance // 2)  # Autograd keeps the copies of both halves.
    for name in _BATCHED:
        tensor = getattr(problem, name)
        if tensor is not None:
            own_batch = tensor.shape[: len(batch)]
            is_shared = name not in _INPUTS and math.prod(own_batch) == 1
            setattr(problem, name, merge_batch(tensor, own_batch if is_shared else batch))
    if problem.query.shape[1] != heads:
        problem.query = problem.query.expand(-1, heads, -1, -1)
    return Whole(problem, lead)


def _should_split(problem: Problem, lead: Shape, allowance: int) -> bool:
    """Where a tracer cannot know the sizes, the answer is no."""
    batch, entries = lead[:-1], math.prod(lead[:-1])
    copies = gradients = 0
    for name in _BATCHED:
        tensor = getattr(problem, name)
        if tensor is None:
            continue
        if len(batch) > 1:
            copies += wasted_bytes(tensor, batch)
        if name in ("key", "value") and tensor.requires_grad and torch.is_grad_enabled():
            own_entries = math.prod(tensor.shape[: len(batch)])
            inner = math.prod(tensor.shape[len(batch) :])
            gradients += (entries - own_entries) * inner * tensor.element_size()
    return always(copies > allowance) or always(gradients > _LARGEST_GRADIENT)


def _halve(problem: Problem, lead: Shape, allowance: int) -> Halves:
    batch = [int(size) for size in lead[:-1]]
    dims = [dim for dim, size in enumerate(batch) if size > 1]
    # Dropout counts batch entries in order. Otherwise the shortest cut makes the fewest pieces.
    dim = dims[0] if problem.dropout_p else min([(batch[each], each) for each in dims])[1]
    sizes = [batch[dim] // 2, batch[dim] - batch[dim] // 2]
    halves = [replace(problem), replace(problem)]
    if problem.dropout_p:
        halves[1].batch_offset += sizes[0] * math.prod(batch[dim + 1 :])
    for name in _BATCHED:
        tensor = getattr(problem, name)
        if tensor is not None:
            # With a view for each half, a shared tensor's 16-bit gradients add up pairwise.
            parts = (
                [tensor[...], tensor[...]] if tensor.shape[dim] == 1 else tensor.split(sizes, dim)
            )
            setattr(halves[0], name, parts[0])
            setattr(halves[1], name, parts[1])
    first_lead, second_lead = [(*lead[:dim], size, *lead[dim + 1 :]) for size in sizes]
    fold_second = partial(_fold, lead=second_lead, allowance=allowance)
    return Halves(
        _fold(halves[0], first_lead, allowance), halves[1], fold_second, dim, problem.query
    )
