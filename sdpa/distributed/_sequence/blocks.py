"""Attention of some rows over some keys on this rank, and how such partial results add up."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa._backends.base import Backend, KernelBackend
from sdpa._core.layout import empty_in_order_of
from sdpa._core.normalise import pad_head_dims
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._ops.pair import BACKWARD_OF
from sdpa.distributed._communication.shards import Span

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

    def rows(self, span: Span) -> "Softmax":
        return Softmax(*[span.of_shard(tensor, LENGTH_DIM) for tensor in self])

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

    def rows(self, span: Span) -> "Upstream":
        parts = [None if tensor is None else span.of_shard(tensor, LENGTH_DIM) for tensor in self]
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


def forward(backend: Backend, block: Problem) -> Softmax:
    if not isinstance(backend, KernelBackend):
        out, lse = backend.run(replace(block, return_lse=True))
        assert lse is not None
        return Softmax(out, lse, weight_of(lse, lse))
    out, row_max, row_sum = backend.forward(*_padded(backend, block).arguments())
    return Softmax(out[..., : block.value.shape[3]], row_max, row_sum)


def backward(
    backend: Backend, block: Problem, upstream: Upstream, needs_mask_grad: bool = False
) -> list[Tensor]:
    """The block's terms of the gradients of query, key, value and, if needed, the mask."""
    if not isinstance(backend, KernelBackend):
        return _backward_by_autograd(backend, block, upstream, needs_mask_grad)
    padded = _padded(backend, block)
    extra_columns = (0, padded.value.shape[3] - block.value.shape[3])
    if any(extra_columns):
        grad_out = torch.nn.functional.pad(upstream.grad_out, extra_columns)
        out = torch.nn.functional.pad(upstream.out, extra_columns)
        upstream = upstream._replace(grad_out=grad_out, out=out)
    upstream = upstream._replace(
        row_max=upstream.row_max.contiguous(), row_sum=upstream.row_sum.contiguous()
    )
    op = BACKWARD_OF[backend.forward]
    *grads, grad_mask, _ = op(*upstream, needs_mask_grad, *padded.arguments())
    inputs = (block.query, block.key, block.value)
    grads = [grad[..., : tensor.shape[3]] for grad, tensor in zip(grads, inputs, strict=True)]
    return [*grads, grad_mask] if needs_mask_grad else grads


def _padded(backend: KernelBackend, block: Problem) -> Problem:
    block = replace(block)
    pad_head_dims(block, *backend.padded_dims(block))
    return block


def _backward_by_autograd(
    backend: Backend, block: Problem, upstream: Upstream, needs_mask_grad: bool
) -> list[Tensor]:
    """For a backend with no backward operator: the chain rule through `Softmax.absorb`."""
    dtype = upstream.row_max.dtype
    names = ["query", "key", "value", "mask"] if needs_mask_grad else ["query", "key", "value"]
    # An operator's kernel runs with autograd switched off.
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        leaves = {name: getattr(block, name).detach().to(dtype).requires_grad_() for name in names}
        out, lse = backend.run(replace(block, return_lse=True, **leaves))
        assert lse is not None
        with torch.no_grad():
            share, grad_out = upstream.weight_of_lse(lse), upstream.grad_out.to(dtype)
            grad_lse = torch.linalg.vecdot(grad_out, out) + upstream.grad_of_denominator()
            shares = [share[..., None] * grad_out, share * grad_lse]
        return list(torch.autograd.grad([out, lse], list(leaves.values()), shares))
