"""Runs an attention operator on a DTensor's shard, with that shard's dropout offsets."""

from collections.abc import Sequence
from typing import Any

import torch

from sdpa._compat.distributed import group_named
from sdpa._core.options import BACKWARD_ONLY
from sdpa._core.problem import Problem
from sdpa.distributed._communication.library import Kernel, define_pair

# The groups that split the whole problem's batch and heads in turn, and those two sizes.
PREFIX = ("str op", "str[] batch_groups", "str[] head_groups", "SymInt batch", "SymInt heads")


def _kernel(inputs_before_problem: int) -> Kernel:
    def placed(
        op: str, batch_groups: list[str], head_groups: list[str], batch: int, heads: int, *rest: Any
    ) -> Any:
        problem = Problem(*rest[inputs_before_problem:])
        problem.batch_offset += _first_index(batch, batch_groups)
        problem.head_offset += _first_index(heads, head_groups)
        namespace, name = op.split("::")
        kernel = getattr(getattr(torch.ops, namespace), name)
        return kernel(*rest[:inputs_before_problem], *problem.arguments())

    return placed


def _first_index(size: int, group_names: Sequence[Any]) -> int:
    """Of this rank's part, when each group cuts what is left as `torch.chunk` does."""
    first = 0
    for group in map(group_named, group_names):
        chunk = -(-size // group.size())
        start = min(group.rank() * chunk, size)
        first, size = first + start, min(chunk, size - start)
    return first


PLACED = define_pair("placed_attention", PREFIX, _kernel(0), _kernel(len(BACKWARD_ONLY)))
