"""The form in which each rank has the whole sequence, and an equal run of the heads.

The mask, the slopes and the sinks are those of all heads. Their gradients are this rank's terms.
"""

from dataclasses import replace

from torch import Tensor

from sdpa._core.problem import Problem
from sdpa.distributed._sequence import blocks
from sdpa.distributed._sequence.blocks import Softmax, Upstream
from sdpa.distributed._sequence.forms import Call, define_form

HEAD_DIM = 1


def _forward(call: Call) -> Softmax:
    return blocks.forward(call.backend, _own_problem(call))


def _backward(call: Call, upstream: Upstream, needs_mask_grad: bool) -> dict[str, Tensor]:
    whole, own = call.problem, _own_problem(call)
    terms = blocks.backward(call.backend, own, upstream, needs_mask_grad)
    grads = dict(zip(("query", "key", "value"), terms, strict=False))
    if needs_mask_grad:
        assert whole.mask is not None
        grads["mask"] = _among_zeros(call, terms[3], whole.mask, HEAD_DIM)
    if whole.sinks is not None and own.sinks is not None:
        grads["sinks"] = _among_zeros(call, upstream.grad_of_sinks(own.sinks), whole.sinks, 0)
    return grads


def _own_problem(call: Call) -> Problem:
    problem = call.problem
    mask, slopes, sinks = problem.mask, problem.alibi_slopes, problem.sinks
    return replace(
        problem,
        mask=None if mask is None else _own_heads(call, mask, HEAD_DIM),
        alibi_slopes=None if slopes is None else _own_heads(call, slopes, HEAD_DIM),
        sinks=None if sinks is None else _own_heads(call, sinks, 0),
        head_offset=problem.head_offset + call.channel.rank * problem.query.shape[HEAD_DIM],
    )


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
