"""Makes a pair of operators with the schemas of docs/ops.md at home in PyTorch, and calls them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from sdpa._core.layout import empty_in_order_of
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._ops.autograd import autograd_kernel
from sdpa._ops.flops import backward_flops, forward_flops, register_flop_formulas
from sdpa._ops.out_of_memory import call_operator
from sdpa._ops.vmap import map_by_loop, map_forward

# Registrations last as long as their library object.
_libraries: list[torch.library.Library] = []
BACKWARD_OF: dict[OpOverload, OpOverload] = {}


def register_op_pair(forward: OpOverload, backward: OpOverload) -> None:
    """Gives two operators, which have kernels, their fakes, autograd, vmap and flop rules."""
    library = torch.library.Library(forward.namespace, "FRAGMENT")
    _libraries.append(library)
    torch.library.register_fake(forward, fake_forward, lib=library)
    torch.library.register_fake(backward, fake_backward, lib=library)
    torch.library.register_vmap(forward, partial(map_forward, forward), lib=library)
    torch.library.register_vmap(backward, partial(map_by_loop, backward), lib=library)
    library.impl(forward, autograd_kernel(forward, backward), "Autograd")
    register_flop_formulas({forward: forward_flops, backward: backward_flops})
    BACKWARD_OF[forward] = backward


def call_forward(forward: OpOverload, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """`(out, row_max, row_sum)` of a normalised problem."""
    if torch.compiler.is_compiling():
        return forward(*problem.arguments())
    # A batched tensor hides that it requires grad.
    if problem.needs_grad() or torch._C._are_functorch_transforms_active():
        return call_operator(forward, *_short_arguments(problem))
    with torch._C._AutoDispatchBelowAutograd():  # Skips a round trip through Python.
        return call_operator(forward, *_short_arguments(problem))


def _short_arguments(p: Problem) -> tuple[Any, ...]:
    """Leaves out the rarer arguments when none matters: each costs time to convert."""
    if (
        p.diagonal
        or p.softcap
        or p.dropout_p
        or p.num_splits
        or p.wide_results
        or p.deterministic
        or p.for_backward
        or p.alibi_slopes is not None
        or p.sinks is not None
        or p.has_sequences()
    ):
        return p.arguments()
    return p.query, p.key, p.value, p.scale, p.mask, p.window_left, p.window_right, p.bottom_right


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
