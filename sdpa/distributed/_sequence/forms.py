"""Registers a form of distributed attention as a forward and a backward operator.

Their schemas are those of docs/ops.md after `(str group_name, str backend)`. Everything that
depends on the rank happens inside them, so every rank compiles the same graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sdpa._backends.base import Backend
from sdpa._compat.operators import Operator
from sdpa._core.autocast import without_autocast
from sdpa._core.layout import empty_in_order_of
from sdpa._core.options import BACKWARD_RESULTS, OPTIONS, WINDOW
from sdpa._core.problem import Problem
from sdpa._core.softmax import Softmax, Upstream
from sdpa._dispatch.ranking import BACKENDS
from sdpa._ops.autograd import autograd_kernel
from sdpa._ops.pair import split_backward_inputs
from sdpa.distributed._communication.channel import Channel
from sdpa.distributed._communication.library import LIBRARY, define_pair
from sdpa.distributed._communication.roll_call import by_value, open_channel

PREFIX = ("str group_name", "str backend")
_AGREED = [each for each in OPTIONS if not each.is_per_rank and each.name not in WINDOW]


@dataclass
class Call:
    """One run of an operator, which all ranks have agreed on."""

    channel: Channel
    backend: Backend
    problem: Problem


Forward = Callable[[Call], Softmax]
# Returns the gradients of query, key and value, of the mask if asked, and of the sinks if any.
Backward = Callable[[Call, Upstream, bool], dict[str, Tensor]]


def define_form(name: str, forward: Forward, backward: Backward) -> Operator:
    """Returns the forward operator, which is differentiable once."""

    def run_forward(group_name: str, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        problem = Problem(*arguments)
        with without_autocast(problem.query):
            out, row_max, row_sum = forward(_begin(f"{name}_forward", group_name, backend, problem))
        return as_result(out, problem.query, problem), row_max, row_sum

    def run_backward(group_name: str, backend: str, *inputs: Any) -> tuple[Tensor, ...]:
        problem, upstream, needs_mask_grad = split_backward_inputs(inputs)
        with without_autocast(problem.query):
            call = _begin(f"{name}_backward", group_name, backend, problem)
            grads = backward(call, upstream, needs_mask_grad)
        main, extras = BACKWARD_RESULTS[:3], BACKWARD_RESULTS[3:]
        return (
            *[as_result(grads[each], getattr(problem, each), problem) for each in main],
            *[grads.get(each, upstream.row_max.new_empty(0)).contiguous() for each in extras],
        )

    operators = define_pair(name, PREFIX, run_forward, run_backward)
    LIBRARY.impl(operators.forward, autograd_kernel(operators), "Autograd")
    return operators.forward


def option_terms(problem: Problem) -> dict[str, object]:
    """The options on which the ranks must agree, by the names that callers know."""
    terms: dict[str, object] = {
        "scale": problem.scale,
        "window": (problem.window_left, problem.window_right),
        "align": "bottom_right" if problem.bottom_right else "top_left",
        "diagonal": problem.diagonal,
    }
    for option in _AGREED:
        value = getattr(problem, option.name)
        is_small_tensor = option.is_tensor and "rows" not in option.axes
        terms[option.name] = by_value(value) if is_small_tensor else value
    return terms


def as_result(tensor: Tensor, model: Tensor, problem: Problem) -> Tensor:
    """`tensor` with the dtype and strides that the fake implementations promise."""
    result = empty_in_order_of(model, tensor.shape, problem.result_dtype())
    is_ready = tensor.dtype == result.dtype and tensor.stride() == result.stride()
    return tensor if is_ready else result.copy_(tensor)


def _begin(operation: str, group_name: str, backend: str, problem: Problem) -> Call:
    if problem.has_sequences() or problem.has_scales():
        raise RuntimeError(f"{operation} takes no sequence tensors or scales")
    query, key, value = problem.query, problem.key, problem.value
    terms = {"query": query, "key": key, "value": value, **option_terms(problem)}
    channel = open_channel(operation, group_name, query.device, **terms)
    if problem.seed is not None:
        problem.seed = channel.broadcast(problem.seed)
    return Call(channel, BACKENDS[backend], problem)
