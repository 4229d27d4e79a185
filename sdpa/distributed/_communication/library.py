"""Defines the `torch.ops.sdpa_distributed` operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from sdpa.distributed._communication.channel import Channel


def operator(name: str, schema: str | None = None) -> Callable[[Callable[..., Any]], CustomOpDef]:
    return torch.library.custom_op(
        f"sdpa_distributed::{name}",
        mutates_args=(),
        schema=schema,
        # A replay would skip the roll call and the hooks.
        tags=(torch.Tag.cudagraph_unsafe,),
    )


def keep_scalars(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The `setup_context` of a linear operator, whose first input is its only tensor."""
    ctx.scalars = inputs[1:]


def check_group_size(channel: Channel, group_size: int) -> None:
    """An exported program carries the size that it was traced with."""
    if channel.size != group_size:
        raise RuntimeError(f"{channel.operation} needs {group_size} ranks, got {channel.size}")
