"""The attention operators' cost, for `FlopCounterMode`.

As in PyTorch's own formulas, only matrix products count, and hidden scores count too.
"""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.import_hooks import when_imported
from sdpa._compat.operators import Operator
from sdpa._core.checks import count_sequences
from sdpa._core.options import BACKWARD_ONLY, BACKWARD_TANGENT_ONLY, TANGENT_ONLY
from sdpa._core.problem import Problem

# From an operator's arguments.
Formula = Callable[..., int]


def register_flop_formulas(formulas: Mapping[Operator, Formula]) -> None:
    """Takes many at once, since each call leaves a finder for every later import to pass."""

    def register(counter: ModuleType) -> None:
        for op, formula in formulas.items():
            counter.register_flop_formula(op.overloadpacket, get_raw=True)(
                lambda *arguments, out_val=None, formula=formula: formula(*arguments)
            )

    when_imported("torch.utils.flop_counter", register)  # It imports Triton.


def forward_flops(*arguments: Any) -> int:
    problem = Problem(*arguments)
    return 2 * _count_scores(problem) * (problem.key.shape[3] + problem.value.shape[3])


def backward_flops(*arguments: Any) -> int:
    """The scores again and the query's and key's gradients; the weights' and the value's."""
    problem = Problem(*arguments[len(BACKWARD_ONLY) :])
    return 2 * _count_scores(problem) * (3 * problem.key.shape[3] + 2 * problem.value.shape[3])


def tangent_flops(*inputs: Any) -> int:
    """Forward's two products, and one for each tangent of a factor."""
    problem, moves = Problem(*inputs[len(TANGENT_ONLY) :]), _given(TANGENT_ONLY, inputs)
    by_key, by_value = 1 + moves["query"] + moves["key"], 1 + moves["value"]
    width = by_key * problem.key.shape[3] + by_value * problem.value.shape[3]
    return 2 * _count_scores(problem) * width


def backward_tangent_flops(*inputs: Any) -> int:
    """Backward's five products, and one for each tangent of a factor that is an argument."""
    problem = Problem(*inputs[len(BACKWARD_TANGENT_ONLY) :])
    moves = _given(BACKWARD_TANGENT_ONLY, inputs)
    by_key = 3 + 2 * (moves["query"] + moves["key"])
    by_value = 2 + moves["value"] + 2 * moves["grad_out"]
    width = by_key * problem.key.shape[3] + by_value * problem.value.shape[3]
    return 2 * _count_scores(problem) * width


def _given(declarations: Sequence[str], inputs: Sequence[Any]) -> dict[str, bool]:
    """For each argument `tangent_<name>`, whether it is there."""
    named = zip(declarations, inputs, strict=False)
    return {each.partition(" tangent_")[2]: value is not None for each, value in named}


def _count_scores(problem: Problem) -> int:
    """Exact if the lengths can be read, and otherwise an upper bound."""
    batch, heads, rows, _ = problem.query.shape
    slots = problem.key.shape[2]
    if problem.block_table is not None:
        slots *= problem.block_table.shape[1]
    is_readable = type(problem.query) is Tensor and not problem.query.is_meta
    if not (problem.has_sequences() and is_readable):
        return heads * batch * rows * (problem.max_keys or slots)

    def lengths(offsets: Tensor | None, otherwise: int) -> Tensor:
        if offsets is None:
            return problem.query.new_full((count_sequences(problem),), otherwise, dtype=torch.int64)
        return offsets.diff().long()

    keys = lengths(problem.cu_seqlens_k, slots) if problem.key_ends is None else problem.key_ends
    if problem.key_starts is not None:
        keys = keys - problem.key_starts
    return heads * int((lengths(problem.cu_seqlens_q, rows) * keys).sum())
