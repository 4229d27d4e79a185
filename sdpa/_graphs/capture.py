"""All that `graphed` needs from a device, and how CUDA provides it."""

import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol, TypeVar

import torch

from sdpa._compat.graphs import clear_cublas_workspaces

T = TypeVar("T")
Replay = Callable[[], None]


class Pool(Protocol):
    """Memory that graphs share. It lives as long as this object, whatever becomes of its tensors.

    What one recording frees the next may use, so any graph may overwrite the results of another.
    """

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        """Does `work` once. The replay repeats its device operations, on the same addresses."""


class Recorder(Protocol):
    def stream(self, device: torch.device) -> Hashable | None:
        """Names the queue that work now goes to, or None if someone else is recording it."""

    def warm_up(self, device: torch.device, work: Callable[[], T]) -> T:
        """Does `work` once, so that whatever it sets up lazily is ready for a recording."""

    def new_pool(self, device: torch.device) -> Pool: ...


# A process may have one capture under way, and work on its stream would join it. So a thread holds
# this to warm up, to record, or to destroy a graph.
_recording = threading.Lock()
_retired: list[torch.cuda.CUDAGraph] = []


@contextmanager
def turn_to_record() -> Iterator[bool]:
    """Whether this thread may warm up or record. It does not wait, for `fn` may be waiting too."""
    if not _recording.acquire(blocking=False):
        yield False
        return
    try:
        yield True
    finally:
        try:
            while _retired and not torch.cuda.is_current_stream_capturing():
                _retired.pop()
        finally:
            _recording.release()


class _CudaGraph:
    """Destroying a graph spoils any capture under way, so one that dies then is kept till later."""

    def __init__(self) -> None:
        self.graph = torch.cuda.CUDAGraph()

    def replay(self) -> None:
        self.graph.replay()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _retired.append(vars(self).pop("graph"))
            with turn_to_record():
                pass


class CudaPool:
    def __init__(self, side_stream: torch.cuda.Stream) -> None:
        self._side_stream = side_stream
        # The allocator's pool dies with its last graph.
        self._latest: _CudaGraph | None = None
        self._of_spoiled_pools: list[_CudaGraph | None] = []

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        recorded = _CudaGraph()
        with torch.cuda.device(self._side_stream.device):
            try:
                result = self._capture(recorded, work)
            except BaseException:
                # PyTorch may go on believing that it is capturing into that pool.
                self._of_spoiled_pools.append(self._latest)
                self._latest = None
                raise
            self._latest = recorded
            recorded.replay()  # Capture launches nothing.
        return result, recorded.replay

    def _capture(self, recorded: _CudaGraph, work: Callable[[], T]) -> T:
        pool = None if self._latest is None else self._latest.graph.pool()
        stream = self._side_stream
        with ExitStack() as stack:
            stack.enter_context(torch.cuda.stream(stream))  # A failed capture does not switch back.
            if gc.isenabled():  # The collector might destroy someone else's graph.
                gc.disable()
                stack.callback(gc.enable)
            # cuBLAS keeps a workspace for each stream, which PyTorch frees with any graph of that
            # stream. With none before and none after, this graph has its own, in its pool.
            clear_cublas_workspaces()
            stack.callback(clear_cublas_workspaces)
            # Capture makes the generator's state tensors, which replays in any mode update.
            with torch.inference_mode(False):
                stack.enter_context(torch.cuda.graph(recorded.graph, pool, stream, "thread_local"))
            return work()


class CudaRecorder:
    def __init__(self) -> None:
        # Libraries and autograd keep state per stream, so warm-up and capture use the same one.
        self._side_streams: dict[Hashable, torch.cuda.Stream] = {}

    def stream(self, device: torch.device) -> Hashable | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(device).cuda_stream

    def warm_up(self, device: torch.device, work: Callable[[], T]) -> T:
        current, side = torch.cuda.current_stream(device), self._side_stream(device)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                return work()
        finally:
            current.wait_stream(side)

    def new_pool(self, device: torch.device) -> Pool:
        return CudaPool(self._side_stream(device))

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        current = (device, self.stream(device))
        if current not in self._side_streams:
            self._side_streams[current] = torch.cuda.Stream(device)
        return self._side_streams[current]


# By device type. On any other device, a graphed function is simply called.
RECORDERS: dict[str, Recorder] = {"cuda": CudaRecorder()}
