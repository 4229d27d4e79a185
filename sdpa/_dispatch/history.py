"""What a setting was when the forward ran that autograd is now recomputing.

Activation checkpointing repeats forward code during backward, usually after the `with` block that
made a setting has ended. Autograd numbers a thread's nodes in order, so each thread logs the
numbers at which the setting changed, and a recomputation looks up the node that asked for it.
"""

import threading
from collections import deque
from typing import Generic, TypeVar

from sdpa._compat.autograd import is_device_thread, next_node_number, running_node_number

T = TypeVar("T")

_CHANGES_KEPT = 1 << 14


class History(Generic[T]):
    def __init__(self, initial: T) -> None:
        self._initial = initial
        self._thread = threading.local()
        self._latest: deque[tuple[int, T]] | None = None  # (first node number, value), oldest first

    def record(self, value: T, nodes_ago: int = 0) -> None:
        """The setting is `value` from this thread's next node on."""
        log = self._latest = self._own_log()
        first = next_node_number() - nodes_ago
        while log and log[-1][0] >= first:
            log.pop()
        log.append((first, value))

    def in_forward(self, otherwise: T) -> T:
        """The value when the node that is running was made, or `otherwise` if none is."""
        number = running_node_number()
        if number is None or self._latest is None:
            return otherwise
        for first, value in reversed(
            self._latest.copy() if is_device_thread() else self._own_log()
        ):
            if first <= number:
                return value
        return self._initial

    def _own_log(self) -> deque[tuple[int, T]]:
        return vars(self._thread).setdefault("log", deque(maxlen=_CHANGES_KEPT))
