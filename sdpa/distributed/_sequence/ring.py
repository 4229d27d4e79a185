"""The form in which keys and values travel round the ring of ranks.

In turn `t` a rank works on the keys of the rank `t` places before it. It passes on only those that
a rank further round will see, and only the gradients of those that a rank so far has seen.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from sdpa._core.softmax import Softmax, Upstream
from sdpa.distributed._sequence.by_length import BackwardRows, ForwardRows
from sdpa.distributed._sequence.forms import Call, define_form
from sdpa.distributed._sequence.keys import Keys, Reach, Spans

_NOTHING = Keys((), [])


def _forward(call: Call) -> Softmax:
    rows = ForwardRows(call)
    ring = _Ring(call, rows.reach)
    held = ring.own
    for turn in range(ring.size):
        with ring.passing(turn, keys=held) as (arriving, _):
            rows.attend(held, ring.seen_in(turn))
        held = arriving
    return rows.result


def _backward(call: Call, upstream: Upstream, _needs_mask_grad: bool) -> dict[str, Tensor]:
    """Gradients follow their keys one turn behind.

    A rank's own keys need no transfer, so one chunk hides the first and the other hides the last.
    """
    rows = BackwardRows(call, upstream)
    ring = _Ring(call, rows.reach)
    own, grads = ring.own, _NOTHING
    early = own.spans[:1]
    late = tuple(span._replace(local=0) for span in own.spans[1:])

    with ring.passing(0, keys=own) as (held, _):
        late_grads = rows.differentiate(own, late, within=late)
    for turn in range(1, ring.size):
        with ring.passing(turn, keys=held, grads=grads) as (arriving, earlier_grads):
            grads = rows.differentiate(held, ring.seen_in(turn), within=ring.seen_until(turn))
        grads.add(earlier_grads)
        held = arriving
        del earlier_grads
    with ring.passing(ring.size, grads=grads) as (_, others_grads):
        grads = rows.differentiate(own, early, within=own.spans)
    grads.add(late_grads)
    grads.add(others_grads)
    return rows.named_grads(grads.tensors)


class _Ring:
    def __init__(self, call: Call, reach: Reach) -> None:
        self.channel, self.reach, self.size = call.channel, reach, call.channel.size
        self.own = Keys(reach.own_keys(call.channel.rank), [call.problem.key, call.problem.value])

    def seen_in(self, turn: int) -> Spans:
        return self._seen(turn, range(turn, turn + 1))

    def seen_until(self, turn: int) -> Spans:
        """By any rank but their owner, which keeps its terms of their gradients at home."""
        return self._seen(turn, range(1, turn + 1))

    @contextmanager
    def passing(
        self, turn: int, keys: Keys = _NOTHING, grads: Keys = _NOTHING
    ) -> Iterator[tuple[Keys, Keys]]:
        """Sends this turn's keys and the last turn's gradients to the next rank.

        Gives buffers for the next turn's keys, and for this turn's gradients from earlier ranks.
        """
        ahead, behind = range(turn + 1, self.size), range(1, turn)
        keys = keys.packed(self._seen(turn, ahead)) if ahead else _NOTHING
        next_keys = keys.new_empty(self._seen(turn + 1, ahead))
        earlier_grads = grads.new_empty(self._seen(turn, behind))
        channel = self.channel
        sends = [(channel.peer(1), each) for each in (*keys.tensors, *grads.tensors)]
        buffers = (*next_keys.tensors, *earlier_grads.tensors)
        with channel.exchanging(sends, [(channel.peer(-1), each) for each in buffers]):
            yield next_keys, earlier_grads

    def _seen(self, turn: int, hops: range) -> Spans:
        return self.reach.seen(self.channel.peer(-turn), hops)


ring_forward = define_form("ring_attention", _forward, _backward)
