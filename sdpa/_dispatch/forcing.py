"""Which backend a thread has forced: now, or when the forward that it is recomputing ran.

Activation checkpointing repeats forward code during backward, usually after the block that forced
a backend has ended. Autograd numbers its nodes in order, so each thread logs the numbers at which
its choice changed, and a recomputation looks up the node that asked for it.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_OUTSIDE_BACKWARD = -1
_CHANGES_KEPT = 1 << 14

Log = deque[tuple[int, str | None]]  # (first node number, backend name), oldest first


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.backward_id = _OUTSIDE_BACKWARD  # of the backward pass in which `name` was set
        self.log: Log = deque(maxlen=_CHANGES_KEPT)


_state = _ThreadState()
_latest_log: Log | None = None  # None until a thread forces a backend


def forced_name() -> str | None:
    if torch.compiler.is_dynamo_compiling() or _latest_log is None:
        return _state.name
    if torch._C._current_graph_task_id() == _state.backward_id:
        return _state.name
    node = torch._C._current_autograd_node()
    if node is None:
        return _state.name
    # Autograd's device threads run the nodes of the thread that called backward.
    is_device_thread = isinstance(threading.current_thread(), threading._DummyThread)
    number = node._sequence_nr()
    for first, name in reversed(_latest_log.copy() if is_device_thread else _state.log):
        if first <= number:
            return name
    return None


@contextmanager
def force(name: str) -> Iterator[None]:
    outer_name, outer_backward_id = _state.name, _state.backward_id
    _state.name = name
    is_logged = False
    if not torch.compiler.is_dynamo_compiling():
        _state.backward_id = torch._C._current_graph_task_id()
        # A block inside checkpointed code is entered again when that is recomputed.
        is_logged = not _inside_checkpoint()
    if is_logged:
        _log_change(name)
    try:
        yield
    finally:
        _state.name, _state.backward_id = outer_name, outer_backward_id
        if is_logged:
            _log_change(outer_name)


def _log_change(name: str | None) -> None:
    global _latest_log
    log = _latest_log = _state.log
    next_node = torch.autograd._get_sequence_nr()
    if log and log[-1][0] == next_node:
        log.pop()
    log.append((next_node, name))


def _inside_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
