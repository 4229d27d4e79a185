"""Defines the `torch.ops.sdpa_distributed` operators."""

from collections.abc import Callable
from typing import Any

import torch

from sdpa._compat.compiler import never_compiled
from sdpa._core.options import backward_schema, forward_schema
from sdpa._ops.fakes import fake_backward, fake_forward
from sdpa._ops.pair import OperatorPair
from sdpa._ops.registration import Kernel, after
from sdpa.distributed._communication.channel import Channel

_NAMESPACE = "sdpa_distributed"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # A replay would skip the roll call and the hooks.
LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def operator(name: str, schema: str | None = None) -> Callable[[Kernel], Any]:
    return torch.library.custom_op(
        f"{_NAMESPACE}::{name}", mutates_args=(), schema=schema, tags=_TAGS
    )


def define_pair(
    name: str, prefix: tuple[str, ...], forward: Kernel, backward: Kernel
) -> OperatorPair:
    """Attention operators whose schemas are those of docs/ops.md after `prefix`."""
    for way, schema, kernel, fake in (
        ("forward", forward_schema(*prefix), forward, fake_forward),
        ("backward", backward_schema(*prefix), backward, fake_backward),
    ):
        defined = LIBRARY.define(
            f"{name}_{way}{schema}", tags=(*_TAGS, torch.Tag.pt2_compliant_tag)
        )
        LIBRARY.impl(defined, never_compiled(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(
            f"{_NAMESPACE}::{defined}", after(len(prefix), fake), lib=LIBRARY
        )
    return OperatorPair(
        _NAMESPACE,
        name,
        len(prefix),
        f"{name} has no second derivative: create_graph must be False",
    )


def keep_scalars(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The `setup_context` of a linear operator, whose first input is its only tensor."""
    ctx.scalars = inputs[1:]


def check_group_size(channel: Channel, group_size: int) -> None:
    """An exported program carries the size that it was traced with."""
    if channel.size != group_size:
        raise RuntimeError(f"{channel.operation} needs {group_size} ranks, got {channel.size}")
