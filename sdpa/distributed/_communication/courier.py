"""Calls hooks on a thread of their own, which never holds up a step or spoils the exit."""

import ctypes
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

_MOST_PENDING_CALLS = 1 << 14
_SECONDS_PER_LOOK, _MOST_LOOKS = 0.25, 240
_IDLE_SHARE = 0.02  # Of one core.

_log = logging.getLogger("sdpa.distributed")

Hook = Callable[[Any], object]


class Courier:
    """Makes calls in order. If it falls far behind, it drops the new ones."""

    def __init__(self, capacity: int = _MOST_PENDING_CALLS) -> None:
        self._calls: queue.Queue[tuple[Hook, object]] = queue.Queue(capacity)
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._has_dropped = self._is_closed = False

    def start(self) -> None:
        with self._starting:
            if not (self._is_running() or self._is_closed):  # Threads die in a fork.
                self._thread = threading.Thread(target=self._run, name="sdpa-hooks", daemon=True)
                self._thread.start()

    def post(self, hook: Hook, argument: object) -> None:
        try:
            self._calls.put_nowait((hook, argument))
        except queue.Full:
            if not self._has_dropped:
                self._has_dropped = True
                _log.warning("Hooks are %d calls behind: dropping events.", self._calls.maxsize)

    def drain(self, seconds: float) -> bool:
        """Whether all posted calls were made within `seconds`."""
        with self._calls.all_tasks_done:
            return self._calls.all_tasks_done.wait_for(
                lambda: not self._calls.unfinished_tasks, seconds
            )

    def close(self, seconds: float) -> None:
        """Gives the posted calls `seconds`, then drops the rest and stops the hook that is running.

        Python ends a daemon thread when it next asks for the GIL, which aborts the process if that
        is on the way out of a torch operation. So this waits for a hook that is computing, but not
        for one that is blocked.
        """
        is_done = not self._is_running() or self.drain(seconds)
        self._is_closed = True
        if is_done or self._thread is None:
            return
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
        for _ in range(_MOST_LOOKS):
            before = time.process_time()
            self._thread.join(_SECONDS_PER_LOOK)
            is_idle = time.process_time() - before < _IDLE_SHARE * _SECONDS_PER_LOOK
            if is_idle or not self._is_running():
                return

    def _is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _run(self) -> None:
        while not self._is_closed:
            self._call(*self._calls.get())
            self._calls.task_done()

    def _call(self, hook: Hook, argument: object) -> None:
        try:
            if not self._is_closed:
                hook(argument)
        except BaseException:
            if not self._is_closed:
                _log.exception("The hook %r raised.", hook)
