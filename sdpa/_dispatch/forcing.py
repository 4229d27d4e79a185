"""Which backend a thread has forced: now, or when the forward that it is recomputing ran.

Activation checkpointing repeats forward code during backward, usually after the block that forced
a backend has ended. Autograd numbers its nodes in order, so each thread logs the numbers at which
its choice changed, and a recomputation looks up the node that asked for it.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch.compiler import is_dynamo_compiling

from sdpa._compat.autograd import (
    OUTSIDE_BACKWARD,
    backward_id,
    checkpoint_hook,
    is_device_thread,
    next_node_number,
    running_node_number,
)
from sdpa._dispatch.ranking import BACKENDS

_CHANGES_KEPT = 1 << 14

Log = deque[tuple[int, str | None]]  # (first node number, backend name), oldest first


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.backward_id = OUTSIDE_BACKWARD  # of the backward pass in which `name` was set
        self.log: Log = deque(maxlen=_CHANGES_KEPT)


_state = _ThreadState()
latest_log: Log | None = None  # None until a thread forces a backend


def backend(name: str) -> AbstractContextManager[None]:
    """Within a `with` block, this thread's calls use the named backend, or raise if it cannot."""
    if not isinstance(name, str) or name not in BACKENDS:
        raise RuntimeError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    return _force(name)


def forced_name() -> str | None:
    if is_dynamo_compiling() or latest_log is None or backward_id() == _state.backward_id:
        return _state.name
    number = running_node_number()
    if number is None:
        return _state.name
    for first, name in reversed(latest_log.copy() if is_device_thread() else _state.log):
        if first <= number:
            return name
    return None


@contextmanager
def _force(name: str) -> Iterator[None]:
    outer_name, outer_backward_id = _state.name, _state.backward_id
    _state.name = name
    is_logged = False
    if not is_dynamo_compiling():
        _state.backward_id = backward_id()
        # A block inside checkpointed code is entered again when that is recomputed.
        is_logged = checkpoint_hook() is None
    if is_logged:
        _log_change(name)
    try:
        yield
    finally:
        _state.name, _state.backward_id = outer_name, outer_backward_id
        if is_logged:
            _log_change(outer_name)


def _log_change(name: str | None) -> None:
    global latest_log
    log = latest_log = _state.log
    next_node = next_node_number()
    if log and log[-1][0] == next_node:
        log.pop()
    log.append((next_node, name))
