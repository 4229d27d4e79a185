"""Differentiable operators that move a tensor between layouts.

A tensor that is the same on every rank has a gradient that is too. Each operator's backward is
therefore its opposite: `shard` and `unshard`, `replicate` and `all_reduce`, `all_to_all` reversed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sdpa.distributed._communication import shards
from sdpa.distributed._communication.arguments import (
    check_local,
    check_multiple,
    checked_dim,
    name_and_size,
)
from sdpa.distributed._communication.channel import Channel
from sdpa.distributed._communication.library import check_group_size, keep_scalars, operator
from sdpa.distributed._communication.roll_call import open_channel, refusing_together


def shard(x: Tensor, dim: int, *, group: ProcessGroup | None = None) -> Tensor:
    """This rank's part of `x`, which is the same on every rank. Does not communicate.

    `dim` is cut into `2 * ranks` chunks. Rank `r` gets the `r`-th from the start, then the `r`-th
    from the end, which balances causal attention.
    """
    group_name, ranks = name_and_size(group)
    check_local(x=x)
    dim = checked_dim(dim, x)
    check_multiple("the length of x along dim (two chunks for each rank)", x.shape[dim], 2 * ranks)
    return shard_op(x, dim, True, group_name, ranks)


def unshard(x: Tensor, dim: int, *, group: ProcessGroup | None = None) -> Tensor:
    """The inverse of `shard`: the whole tensor, on every rank."""
    group_name, ranks = name_and_size(group)
    with refusing_together("unshard", group_name, x):
        check_local(x=x)
        dim = checked_dim(dim, x)
        check_multiple("the length of x along dim (two chunks)", x.shape[dim], 2)
    return unshard_op(x, dim, True, group_name, ranks)


@operator("shard")
def shard_op(x: Tensor, dim: int, balanced: bool, group_name: str, group_size: int) -> Tensor:
    channel = Channel("shard", group_name)
    check_group_size(channel, group_size)
    return shards.take(x, dim, channel.rank, channel.size, balanced)


@operator("unshard")
def unshard_op(x: Tensor, dim: int, balanced: bool, group_name: str, group_size: int) -> Tensor:
    channel = open_channel("unshard", group_name, x.device, x=x, dim=dim, balanced=balanced)
    check_group_size(channel, group_size)
    return shards.join(channel.all_gather(x), dim, balanced)


@operator("all_reduce")
def all_reduce(x: Tensor, group_name: str) -> Tensor:
    return open_channel("all_reduce", group_name, x.device, x=x).all_reduce(x)


@operator("replicate")
def replicate(x: Tensor, group_name: str) -> Tensor:
    """Marks where the ranks begin to use a common `x` in different ways."""
    return x.clone(memory_format=torch.contiguous_format)


@operator("all_to_all")
def all_to_all(
    x: Tensor,
    split_dim: int,
    split_balanced: bool,
    join_dim: int,
    join_balanced: bool,
    group_name: str,
    group_size: int,
    role: str = "",
    heads: int = 0,
) -> Tensor:
    """From a shard along `join_dim` to a shard along `split_dim`.

    `role` and `heads` are only for the roll call, to which unlike tensors may look alike.
    """
    layouts = (split_dim, split_balanced, join_dim, join_balanced)
    terms = {"x": x, "layouts": layouts, "role": role, "heads": heads}
    channel = open_channel("all_to_all", group_name, x.device, **terms)
    check_group_size(channel, group_size)
    parts = channel.all_to_all(shards.split(x, split_dim, channel.size, split_balanced))
    return shards.join(parts, join_dim, join_balanced)


@shard_op.register_fake
def _(x: Tensor, dim: int, balanced: bool, group_name: str, group_size: int) -> Tensor:
    return x.new_empty(shards.resized(x, dim, x.shape[dim] // group_size))


@unshard_op.register_fake
def _(x: Tensor, dim: int, balanced: bool, group_name: str, group_size: int) -> Tensor:
    return x.new_empty(shards.resized(x, dim, x.shape[dim] * group_size))


@all_to_all.register_fake
def _(
    x: Tensor, split_dim: int, _: bool, join_dim: int, __: bool, ___: str, ranks: int, *terms: Any
) -> Tensor:
    shape = shards.resized(x, split_dim, x.shape[split_dim] // ranks)
    shape[join_dim] *= ranks
    return x.new_empty(shape)


def _same_shape(x: Tensor, group_name: str) -> Tensor:
    return x.new_empty(x.shape)


def _backward_is(opposite: Any) -> Any:
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The dispatcher leaves out trailing arguments that have their defaults.
        return opposite(grad, *ctx.scalars), *[None] * (len(ctx.needs_input_grad) - 1)

    return backward


def _all_to_all_reversed(x: Tensor, *scalars: Any) -> Tensor:
    split, join, rest = scalars[:2], scalars[2:4], scalars[4:]
    return all_to_all(x, *join, *split, *rest)


all_reduce.register_fake(_same_shape)
replicate.register_fake(_same_shape)
for _op, _opposite in (
    (shard_op, unshard_op),
    (unshard_op, shard_op),
    (all_reduce, replicate),
    (replicate, all_reduce),
    (all_to_all, _all_to_all_reversed),
):
    _op.register_autograd(_backward_is(_opposite), setup_context=keep_scalars)
