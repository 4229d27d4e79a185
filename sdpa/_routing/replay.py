"""Gives each call in a recomputed checkpoint the decision that it got in forward.

Activation checkpointing repeats forward code during backward, and fails or is silently wrong unless
it runs the same kernels. So calls inside a checkpoint are logged, with the number of autograd's
latest node, and a recomputation finds its place in the log from the node that asked for it.
"""

import threading
import weakref
from collections import deque
from itertools import dropwhile, takewhile
from typing import Any, Generic, NamedTuple, TypeVar

from sdpa._compat.autograd import (
    backward_id,
    checkpoint_hook,
    is_inside_function,
    is_recomputing,
    next_node_number,
    running_node_number,
)

T = TypeVar("T")

_CALLS_KEPT = 1 << 14


class _Call(NamedTuple):
    node: int
    hook: weakref.ref[Any] | None  # Of a non-reentrant checkpoint. It dies with the graph.
    decision: Any


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.log: deque[_Call] = deque(maxlen=_CALLS_KEPT)  # Each thread numbers its own nodes.
        self.recomputation: tuple[int, int] | None = None
        self.upcoming: list[_Call] = []  # Last first.


class Replay(Generic[T]):
    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._latest_log = self._thread.log  # Backward may run in another thread than forward did.

    def as_in_forward(self, decision: T) -> T:
        """`decision`, unless this call is a repeat."""
        node, hook = running_node_number(), checkpoint_hook()
        if node is not None:
            decision = self._next_decision(node, hook is not None, decision)
        if is_inside_function() if hook is None else not is_recomputing(hook):
            log = self._latest_log = self._thread.log
            log.append(
                _Call(next_node_number() - 1, None if hook is None else weakref.ref(hook), decision)
            )
        return decision

    def _next_decision(self, node: int, has_hook: bool, otherwise: T) -> T:
        thread = self._thread
        if thread.recomputation != (backward_id(), node):
            thread.recomputation = backward_id(), node
            logs = thread.log, self._latest_log.copy()
            hooked = [_from_hooked_checkpoint(log, node) for log in logs if has_hook]
            nearest = sorted(
                filter(None, [_from_reentrant_checkpoint(log, node) for log in logs]),
                key=lambda calls: calls[-1].node,
            )
            thread.upcoming = next(filter(None, [*hooked, *nearest]), [])
        if len(thread.upcoming) > 1:
            return thread.upcoming.pop().decision
        return thread.upcoming[0].decision if thread.upcoming else otherwise


def _from_reentrant_checkpoint(log: deque[_Call], node: int) -> list[_Call]:
    """Its one node was made before its calls."""
    return list(takewhile(lambda call: call.node >= node, reversed(log)))


def _from_hooked_checkpoint(log: deque[_Call], node: int) -> list[_Call]:
    """The node is among its own, nearly always after its first call."""
    earlier = dropwhile(lambda call: call.node > node, reversed(log))
    last = next(earlier, None)
    if last is None or last.hook is None or last.hook() is None:
        return []
    first = [last, *takewhile(lambda call: call.hook == last.hook, earlier)][-1]
    return [*takewhile(lambda call: call is not first, reversed(log)), first]
