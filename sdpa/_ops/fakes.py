"""The shapes, strides and dtypes of the attention operators' results."""

from typing import Any

import torch
from torch import Tensor

from sdpa._core.layout import empty_in_order_of
from sdpa._core.options import BACKWARD_ONLY, BACKWARD_TANGENT_ONLY, FUNCTIONS, TANGENT_ONLY
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.programs.format import arithmetic_dtype
from sdpa._ops.pair import split_flex_backward_inputs


def fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    problem = Problem(*arguments)
    query, rows = problem.query, problem.query.shape[:3]
    out = empty_in_order_of(query, (*rows, problem.value.shape[3]), problem.result_dtype())
    row_max = query.new_empty(rows, dtype=accumulation_dtype(query.dtype))
    return out, row_max, torch.empty_like(row_max)


def fake_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    needs_mask_grad: bool,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    problem = Problem(*arguments)
    inputs = (problem.query, problem.key, problem.value)
    extras = (problem.mask if needs_mask_grad else None, problem.sinks)
    return (
        *[empty_in_order_of(tensor, tensor.shape, problem.result_dtype()) for tensor in inputs],
        *[row_max.new_empty((0,) if tensor is None else tensor.shape) for tensor in extras],
    )


def fake_backward_with_slopes(*inputs: Any) -> tuple[Tensor, ...]:
    grads, slopes = fake_backward(*inputs), Problem(*inputs[len(BACKWARD_ONLY) :]).alibi_slopes
    return *grads, grads[-1].new_empty((0,) if slopes is None else slopes.shape)


def fake_tangent(*inputs: Any) -> tuple[Tensor, ...]:
    out, row_max, row_sum = fake_forward(*inputs[len(TANGENT_ONLY) :])
    return out, torch.empty_like(row_max), row_max, row_sum


def fake_backward_tangent(*inputs: Any) -> tuple[Tensor, ...]:
    arguments = inputs[len(BACKWARD_TANGENT_ONLY) :]
    return fake_backward_with_slopes(*inputs[: len(BACKWARD_ONLY)], *arguments)


def fake_flex_backward(*inputs: Any) -> list[Tensor]:
    problem, words, upstream, _ = split_flex_backward_inputs(inputs)
    assert problem.functions is not None
    gradient = problem.functions.read(words, "gradient", upstream.row_max.dtype)
    learned = set() if gradient is None else gradient.accumulated()
    return [
        *fake_backward(*inputs[len(FUNCTIONS) + 1 :]),
        *[
            each.new_empty(each.shape, dtype=arithmetic_dtype(each.dtype))
            if at in learned
            else upstream.row_max.new_empty((0,))
            for at, each in enumerate(problem.captures())
        ],
    ]
