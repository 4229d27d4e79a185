"""Registers a form of distributed attention as a forward and a backward operator.

Their schemas are those of docs/ops.md after `(str group_name, str backend)`. Everything that
depends on the rank happens inside them, so every rank compiles the same graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from sdpa._backends.base import Backend
from sdpa._core.layout import empty_in_order_of
from sdpa._core.normalise import without_autocast
from sdpa._core.problem import Problem
from sdpa._dispatch.plan import BACKENDS
from sdpa._ops.pair import fake_backward, fake_forward
from sdpa.distributed._communication.channel import Channel
from sdpa.distributed._communication.library import operator
from sdpa.distributed._communication.roll_call import by_value, open_channel
from sdpa.distributed._sequence.blocks import Softmax, Upstream

_PREFIX = ("str group_name", "str backend")
# In the order of the backward operator's results.
_DIFFERENTIABLE = ("query", "key", "value", "mask", "sinks")
_NAMES = [field.name for field in fields(Problem)]
_POSITIONS = [len(_PREFIX) + _NAMES.index(name) for name in _DIFFERENTIABLE]


@dataclass
class Call:
    """One run of an operator, which all ranks have agreed on."""

    channel: Channel
    backend: Backend
    problem: Problem


Forward = Callable[[Call], Softmax]
# Returns the gradients of query, key and value, of the mask if asked, and of the sinks if any.
Backward = Callable[[Call, Upstream, bool], dict[str, Tensor]]


def define_form(name: str, forward: Forward, backward: Backward) -> CustomOpDef:
    """Returns the forward operator, which is differentiable once."""

    @operator(f"{name}_forward", prefixed_schema(torch.ops.sdpa.attention_forward.default))
    def forward_op(group_name: str, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        problem = Problem(*arguments)
        with without_autocast(problem.query.device):
            out, row_max, row_sum = forward(_begin(f"{name}_forward", group_name, backend, problem))
        return as_result(out, problem.query, problem), row_max, row_sum

    @operator(f"{name}_backward", prefixed_schema(torch.ops.sdpa.attention_backward.default))
    def backward_op(group_name: str, backend: str, *inputs: Any) -> tuple[Tensor, ...]:
        upstream, needs_mask_grad, problem = Upstream(*inputs[:5]), inputs[5], Problem(*inputs[6:])
        with without_autocast(problem.query.device):
            call = _begin(f"{name}_backward", group_name, backend, problem)
            grads = backward(call, upstream, needs_mask_grad)
        main, extras = _DIFFERENTIABLE[:3], _DIFFERENTIABLE[3:]
        return (
            *[as_result(grads[each], getattr(problem, each), problem) for each in main],
            *[grads.get(each, upstream.row_max.new_empty(0)).contiguous() for each in extras],
        )

    def differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{name} has no second derivative: create_graph must be False")
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        inputs = [s if t is None else t for s, t in zip(ctx.scalars, tensors, strict=True)]
        prefix, arguments = inputs[: len(_PREFIX)], inputs[len(_PREFIX) :]
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        # The dispatcher leaves out trailing arguments that have their defaults.
        wanted = {at for at, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted}
        needs_mask_grad = _POSITIONS[_DIFFERENTIABLE.index("mask")] in wanted
        upstream = (grad_out, grad_lse, out, row_max, row_sum)
        grads = backward_op(*prefix, *upstream, needs_mask_grad, *arguments)
        by_position = dict(zip(_POSITIONS, grads, strict=True))
        positions = range(len(ctx.needs_input_grad))
        return tuple(by_position.get(at) if at in wanted else None for at in positions)

    forward_op.register_fake(lambda _, __, *arguments: fake_forward(*arguments))
    backward_op.register_fake(lambda _, __, *arguments: fake_backward(*arguments))
    forward_op.register_autograd(differentiate, setup_context=_save)
    return forward_op


def prefixed_schema(op: torch._ops.OpOverload, prefix: Sequence[str] = _PREFIX) -> str:
    signature = str(op._schema).split("(", 1)[1]
    return f"({', '.join(prefix)}, {signature}"


def option_terms(problem: Problem) -> dict[str, object]:
    """The options on which the ranks must agree."""
    return {
        "scale": problem.scale,
        "window": (problem.window_left, problem.window_right),
        "align": "bottom_right" if problem.bottom_right else "top_left",
        "softcap": problem.softcap,
        "alibi_slopes": by_value(problem.alibi_slopes),
        "sinks": by_value(problem.sinks),
        "dropout_p": problem.dropout_p,
        "mask": problem.mask,
    }


def as_result(tensor: Tensor, model: Tensor, problem: Problem) -> Tensor:
    """`tensor` with the dtype and strides that the fake implementations promise."""
    result = empty_in_order_of(model, tensor.shape, problem.result_dtype())
    is_ready = tensor.dtype == result.dtype and tensor.stride() == result.stride()
    return tensor if is_ready else result.copy_(tensor)


def _begin(operation: str, group_name: str, backend: str, problem: Problem) -> Call:
    if problem.has_sequences():
        raise RuntimeError(f"{operation} takes no sequence tensors")
    query, key, value = problem.query, problem.key, problem.value
    terms = {"query": query, "key": key, "value": value, **option_terms(problem)}
    channel = open_channel(operation, group_name, query.device, **terms)
    if problem.seed is not None:
        problem.seed = channel.broadcast(problem.seed)
    return Call(channel, BACKENDS[backend], problem)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.scalars = [None if isinstance(value, Tensor) else value for value in inputs]
    tensors = [value if isinstance(value, Tensor) else None for value in inputs]
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
