"""All that `graphed` needs from a device, and how CUDA provides it."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Protocol, TypeVar

import torch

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


class CudaPool:
    def __init__(self, side_stream: torch.cuda.Stream) -> None:
        self._side_stream = side_stream
        self._latest: torch.cuda.CUDAGraph | None = None  # A pool dies with its last graph.

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        graph, stream = torch.cuda.CUDAGraph(), self._side_stream
        pool = None if self._latest is None else self._latest.pool()
        with torch.cuda.device(stream.device):
            with ExitStack() as stack:
                # Capture makes the generator's state tensors, which replays in any mode update.
                with torch.inference_mode(False):
                    stack.enter_context(torch.cuda.graph(graph, pool, stream, "thread_local"))
                result = work()
            self._latest = graph
            graph.replay()  # Capture launches nothing.
        return result, graph.replay


class CudaRecorder:
    def __init__(self) -> None:
        # Libraries keep a workspace per stream, so warm-up and capture must use the same one.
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
