"""Whether a call is routed: in eager code, in compiled code, and in a recomputed forward."""

import threading

from sdpa._compat.autograd import OUTSIDE_BACKWARD, backward_id, is_inside_checkpoint
from sdpa._dispatch.forcing import forced_name
from sdpa._dispatch.history import History


class _ThreadState(threading.local):
    switches_seen = 0
    switched_in = OUTSIDE_BACKWARD  # The backward pass in which this thread last switched.


class _Routing:
    def __init__(self) -> None:
        self.is_active = False
        self._switches = 0
        self._thread = _ThreadState()
        self._history = History(False)

    @property
    def key(self) -> str:
        """For compiled code. Dynamo records only that PyTorch's function was called."""
        return f"sdpa:{forced_name()}" if self.is_active else ""

    def switch(self, is_active: bool) -> None:
        self.is_active = is_active
        self._thread.switches_seen = self._switches = self._switches + 1
        self._thread.switched_in = backward_id()
        # A switch inside checkpointed code is made again when that is recomputed.
        if self._thread.switched_in == OUTSIDE_BACKWARD and not is_inside_checkpoint():
            self._history.record(is_active)

    def takes_call(self) -> bool:
        """A checkpoint fails unless its recomputation goes the way that its forward went."""
        thread, switches, is_active = self._thread, self._switches, self.is_active
        backward = backward_id()
        if backward != OUTSIDE_BACKWARD:
            is_own_switch = backward == thread.switched_in
            return is_active if is_own_switch else self._history.in_forward(is_active)
        if thread.switches_seen != switches:  # Another thread has switched.
            thread.switches_seen = switches
            self._history.record(is_active, nodes_ago=1)  # A reentrant checkpoint has its node.
        return is_active


routing = _Routing()
