"""Which backend a thread has forced: now, or when the forward that it is recomputing ran."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch.compiler import is_dynamo_compiling

from sdpa._compat.autograd import OUTSIDE_BACKWARD, backward_id, is_inside_checkpoint
from sdpa._dispatch.history import History
from sdpa._dispatch.ranking import BACKENDS


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.backward_id = OUTSIDE_BACKWARD  # of the backward pass in which `name` was set


_state = _ThreadState()
_history = History[str | None](None)


def backend(name: str) -> AbstractContextManager[None]:
    """Within a `with` block, this thread's calls use the named backend, or raise if it cannot."""
    if not isinstance(name, str) or name not in BACKENDS:
        raise RuntimeError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    return _force(name)


def forced_name() -> str | None:
    if is_dynamo_compiling() or backward_id() == _state.backward_id:
        return _state.name
    return _history.in_forward(_state.name)


@contextmanager
def _force(name: str) -> Iterator[None]:
    outer_name, outer_backward_id = _state.name, _state.backward_id
    _state.name = name
    is_logged = False
    if not is_dynamo_compiling():
        _state.backward_id = backward_id()
        # A block inside checkpointed code is entered again when that is recomputed.
        is_logged = not is_inside_checkpoint()
    if is_logged:
        _history.record(name)
    try:
        yield
    finally:
        _state.name, _state.backward_id = outer_name, outer_backward_id
        if is_logged:
            _history.record(outer_name)
