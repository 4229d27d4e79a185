"""Runs an attention operator on a DTensor's shard, with that shard's dropout offsets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.distributed.distributed_c10d import _resolve_process_group

from sdpa._core.problem import Problem
from sdpa.distributed._communication.library import operator
from sdpa.distributed._sequence.forms import prefixed_schema

# The groups that split the whole problem's batch and heads in turn, and those two sizes.
_PREFIX = ("str op", "str[] batch_groups", "str[] head_groups", "SymInt batch", "SymInt heads")


def _define(direction: str, inputs_before_problem: int) -> CustomOpDef:
    model = getattr(torch.ops.sdpa, f"attention_{direction}").default

    @operator(f"placed_attention_{direction}", prefixed_schema(model, _PREFIX))
    def placed(
        op: str, batch_groups: list[str], head_groups: list[str], batch: int, heads: int, *rest: Any
    ) -> Any:
        problem = Problem(*rest[inputs_before_problem:])
        problem.batch_offset += _first_index(batch, batch_groups)
        problem.head_offset += _first_index(heads, head_groups)
        namespace, name = op.split("::")
        kernel = getattr(getattr(torch.ops, namespace), name)
        return kernel(*rest[:inputs_before_problem], *problem.arguments())

    placed.register_fake(lambda *inputs: model(*inputs[len(_PREFIX) :]))
    return placed


def _first_index(size: int, group_names: Sequence[Any]) -> int:
    """Of this rank's part, when each group cuts what is left as `torch.chunk` does."""
    first = 0
    for group in map(_resolve_process_group, group_names):
        chunk = -(-size // group.size())
        start = min(group.rank() * chunk, size)
        first, size = first + start, min(chunk, size - start)
    return first


placed_forward = _define("forward", 0)
placed_backward = _define("backward", 6)
