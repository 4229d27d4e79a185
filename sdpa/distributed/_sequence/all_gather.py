"""The form in which each rank gathers all keys and values at once."""

from torch import Tensor

from sdpa._core.softmax import LENGTH_DIM, Softmax, Upstream
from sdpa.distributed._communication import shards
from sdpa.distributed._communication.shards import Span
from sdpa.distributed._sequence.by_length import BackwardRows, ForwardRows
from sdpa.distributed._sequence.forms import Call, define_form
from sdpa.distributed._sequence.keys import Keys


def _forward(call: Call) -> Softmax:
    rows, whole = ForwardRows(call), _gather_keys(call)
    rows.attend(whole, whole.spans)
    return rows.result


def _backward(call: Call, upstream: Upstream, _: bool) -> dict[str, Tensor]:
    """Gathers again: keeping every layer's whole keys until backward would undo the sharding."""
    channel, rows, whole = call.channel, BackwardRows(call, upstream), _gather_keys(call)
    grads = rows.differentiate(whole, whole.spans, within=whole.spans)
    del whole
    return rows.named_grads(
        [
            channel.reduce_scatter(shards.split(grad, LENGTH_DIM, channel.size, balanced=True))
            for grad in grads.tensors
        ]
    )


def _gather_keys(call: Call) -> Keys:
    tensors = [
        shards.join(call.channel.all_gather(tensor), LENGTH_DIM, balanced=True)
        for tensor in (call.problem.key, call.problem.value)
    ]
    return Keys((Span(0, 0, tensors[0].shape[LENGTH_DIM]),), tensors)


all_gather_forward = define_form("all_gather_attention", _forward, _backward)
