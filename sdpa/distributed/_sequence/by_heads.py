"""The form in which each rank has the whole sequence, and an equal run of the heads.

The mask, the slopes and the sinks are those of all heads. Their gradients are this rank's terms.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from sdpa._core.options import with_axis
from sdpa._core.problem import Problem
from sdpa._core.softmax import Softmax, Upstream
from sdpa.distributed._sequence.forms import Call, define_form

HEAD_DIM = 1
# The inputs hold only this rank's heads already.
_OF_ALL_HEADS = {
    name: dim for name, dim in with_axis("heads").items() if name not in ("query", "key", "value")
}


def _forward(call: Call) -> Softmax:
    return call.backend.forward(_own_problem(call))


def _backward(call: Call, upstream: Upstream, needs_mask_grad: bool) -> dict[str, Tensor]:
    whole, own = call.problem, _own_problem(call)
    terms = call.backend.backward(own, upstream, needs_mask_grad)
    grads = dict(zip(("query", "key", "value"), terms, strict=False))
    if needs_mask_grad:
        assert whole.mask is not None
        grads["mask"] = _among_zeros(call, terms[3], whole.mask, HEAD_DIM)
    if whole.sinks is not None and own.sinks is not None:
        grads["sinks"] = _among_zeros(call, upstream.grad_of_sinks(own.sinks), whole.sinks, 0)
    return grads


def _own_problem(call: Call) -> Problem:
    problem = call.problem
    own: dict[str, Any] = {
        name: _own_heads(call, tensor, dim)
        for name, dim in _OF_ALL_HEADS.items()
        if (tensor := getattr(problem, name)) is not None
    }
    first_head = problem.head_offset + call.channel.rank * problem.query.shape[HEAD_DIM]
    return replace(problem, head_offset=first_head, **own)


def _own_heads(call: Call, tensor: Tensor, dim: int) -> Tensor:
    if tensor.shape[dim] == 1:  # All heads share it.
        return tensor
    heads = call.problem.query.shape[HEAD_DIM]
    return tensor.narrow(dim, call.channel.rank * heads, heads)


def _among_zeros(call: Call, own_grad: Tensor, whole: Tensor, dim: int) -> Tensor:
    grad = own_grad.new_zeros(whole.shape)
    _own_heads(call, grad, dim).copy_(own_grad)
    return grad


head_shard_forward = define_form("head_shard_attention", _forward, _backward)
