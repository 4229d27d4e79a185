"""Matrix products that overlap a collective, chunk by chunk. Each is the other's backward."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sdpa._core.autocast import autocast_dtype, cast_if_eligible, without_autocast
from sdpa._core.problem import accumulation_dtype
from sdpa.distributed._communication import shards
from sdpa.distributed._communication.arguments import (
    check_local,
    check_multiple,
    checked_dim,
    name_and_size,
)
from sdpa.distributed._communication.channel import Channel, Message
from sdpa.distributed._communication.library import check_group_size, operator
from sdpa.distributed._communication.roll_call import open_channel, refusing_together


def fused_all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    dim: int = -2,
    *,
    group: ProcessGroup | None = None,
    balanced: bool = False,
) -> Tensor:
    """`cat(every rank's x, dim) @ weight`. Each shard is multiplied while the next one arrives.

    `weight` is this rank's own, `(in, out)`. If `balanced`, the shards are those of `shard`.
    """
    group_name, ranks = name_and_size(group)
    with refusing_together("fused_all_gather_matmul", group_name, x):
        x, weight, dim = _checked(x, weight, dim, shards.chunks_per_rank(balanced))
    return _all_gather_matmul(x, weight, dim, balanced, group_name, ranks)[0]


def fused_matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    dim: int = -2,
    *,
    group: ProcessGroup | None = None,
    balanced: bool = False,
) -> Tensor:
    """This rank's shard along `dim` of the sum of every rank's `x @ weight`.

    Each shard of the product leaves for its owner while the next one is multiplied.
    """
    group_name, ranks = name_and_size(group)
    with refusing_together("fused_matmul_reduce_scatter", group_name, x):
        x, weight, dim = _checked(x, weight, dim, ranks * shards.chunks_per_rank(balanced))
    return _matmul_reduce_scatter(x, weight, dim, balanced, group_name, ranks)


def _checked(x: Tensor, weight: Tensor, dim: int, chunks: int) -> tuple[Tensor, Tensor, int]:
    check_local(x=x, weight=weight)
    dtype = autocast_dtype(x)
    if dtype is not None:
        x, weight = cast_if_eligible(x, dtype), cast_if_eligible(weight, dtype)
    if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[0]:
        raise RuntimeError(
            "x and weight must have shapes (..., rows, in) and (in, out), "
            f"got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if not x.is_floating_point() or x.dtype != weight.dtype or x.device != weight.device:
        raise RuntimeError(
            "x and weight must share a floating dtype and a device, "
            f"got {x.dtype} on {x.device} and {weight.dtype} on {weight.device}"
        )
    dim = checked_dim(dim, x)
    if dim == x.dim() - 1:
        raise RuntimeError(f"dim must not be the last, which the product sums over, got {dim}")
    check_multiple("the length of x along dim", x.shape[dim], chunks)
    return x, weight, dim


@operator("all_gather_matmul")
def _all_gather_matmul(
    x: Tensor, weight: Tensor, dim: int, balanced: bool, group_name: str, group_size: int
) -> tuple[Tensor, Tensor]:
    """The product, and the gathered `x` for the weight's gradient."""
    terms = {"x": x, "dim": dim, "balanced": balanced}
    channel = open_channel("all_gather_matmul", group_name, x.device, **terms)
    check_group_size(channel, group_size)
    out, gathered = _empty_gathered(x, weight, dim, balanced, group_name, group_size)
    held = [x.contiguous()]
    for turn in range(channel.size):
        with channel.rotating([] if turn == channel.size - 1 else held) as arriving:
            for span in shards.spans(channel.peer(-turn), channel.size, x.shape[dim], balanced):
                chunk = span.of_shard(held[0], dim)
                _multiply_into(span.of_whole(out, dim), chunk, weight)
                span.of_whole(gathered, dim).copy_(chunk)
        held = arriving
    return out, gathered


@operator("matmul_reduce_scatter")
def _matmul_reduce_scatter(
    x: Tensor, weight: Tensor, dim: int, balanced: bool, group_name: str, group_size: int
) -> Tensor:
    """Terms go straight to their owner, which adds them in float32: a ring would round each sum."""
    product = f"{(*x.shape[:-1], weight.shape[1])} {x.dtype}"
    terms = {"product": product, "dim": dim, "balanced": balanced}
    channel = open_channel("matmul_reduce_scatter", group_name, x.device, **terms)
    check_group_size(channel, group_size)
    total: Tensor | None = None
    term = _term_for(channel, channel.peer(1), x, weight, dim, balanced)
    for distance in range(1, channel.size):
        arriving = torch.empty_like(term)
        sends: list[Message] = [(channel.peer(distance), term)]
        with channel.exchanging(sends, [(channel.peer(-distance), arriving)]):
            term = _term_for(channel, channel.peer(distance + 1), x, weight, dim, balanced)
        total = arriving.to(accumulation_dtype(x.dtype)) if total is None else total.add_(arriving)
    return term if total is None else total.add_(term).to(x.dtype)  # The last term is our own.


def _term_for(
    channel: Channel, owner: int, x: Tensor, weight: Tensor, dim: int, balanced: bool
) -> Tensor:
    term = _empty_scattered(x, weight, dim, balanced, "", channel.size)
    for span in shards.spans(owner, channel.size, term.shape[dim], balanced):
        _multiply_into(span.of_shard(term, dim), span.of_whole(x, dim), weight)
    return term


def _multiply_into(out: Tensor, x: Tensor, weight: Tensor) -> None:
    rows = x.flatten(0, -2)
    with without_autocast(x):
        if out.is_contiguous():
            torch.mm(rows, weight, out=out.flatten(0, -2))
        else:
            out.copy_(torch.mm(rows, weight).view(out.shape))


@_all_gather_matmul.register_fake
def _empty_gathered(
    x: Tensor, weight: Tensor, dim: int, balanced: bool, group_name: str, group_size: int
) -> tuple[Tensor, Tensor]:
    shape = shards.resized(x, dim, x.shape[dim] * group_size)
    return x.new_empty((*shape[:-1], weight.shape[1])), x.new_empty(shape)


@_matmul_reduce_scatter.register_fake
def _empty_scattered(
    x: Tensor, weight: Tensor, dim: int, balanced: bool, group_name: str, group_size: int
) -> Tensor:
    shape = shards.resized(x, dim, x.shape[dim] // group_size)
    return x.new_empty((*shape[:-1], weight.shape[1]))


def _save_gathered(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, weight, *ctx.scalars = inputs
    ctx.save_for_backward(output[1] if weight.requires_grad else None, weight)
    ctx.mark_non_differentiable(output[1])
    ctx.out_shape = output[0].shape
    ctx.set_materialize_grads(False)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, *ctx.scalars = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _all_gather_matmul_backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    gathered, weight = _saved_for_one_backward(ctx)
    if grad is None:  # The other ranks still wait for this one's terms.
        grad = weight.new_zeros(ctx.out_shape)
    needs_grad_x = ctx.needs_input_grad[0]
    grad_x = _matmul_reduce_scatter(grad, weight.mT, *ctx.scalars) if needs_grad_x else None
    return grad_x, _grad_of_weight(gathered, grad), *[None] * len(ctx.scalars)


def _matmul_reduce_scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = _saved_for_one_backward(ctx)
    grad_x, gathered_grad = _all_gather_matmul(grad, weight.mT, *ctx.scalars)
    return grad_x, _grad_of_weight(x, gathered_grad), *[None] * len(ctx.scalars)


def _saved_for_one_backward(ctx: Any) -> tuple[Tensor | None, Tensor]:
    if torch.is_grad_enabled():
        raise RuntimeError("fused matmuls have no second derivative: create_graph must be False")
    return ctx.saved_tensors


def _grad_of_weight(x: Tensor | None, grad: Tensor) -> Tensor | None:
    return None if x is None else x.flatten(0, -2).mT @ grad.flatten(0, -2)


_all_gather_matmul.register_autograd(_all_gather_matmul_backward, setup_context=_save_gathered)
_matmul_reduce_scatter.register_autograd(
    _matmul_reduce_scatter_backward, setup_context=_save_inputs
)
