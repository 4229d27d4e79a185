"""As much of `torch.cuda` as `CudaRecorder` calls, for CPU tensors, with the rules of the real one.

`torch.cuda.graph` stays PyTorch's own. What is modelled comes from its `CUDAGraph.cpp`:

- A process has one capture at a time. Waiting for the device or destroying a graph spoils it.
- A spoiled capture raises as it ends, and its pool can never be recorded into again.
- cuBLAS has a workspace for each stream, which is dropped with any graph captured on that stream.
"""

import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch

from sdpa._graphs import capture
from tests.support.graphs.cpu_recorder import CPU, CpuPool, Tape


class Stream:
    device = CPU

    def __init__(self, device=None):
        self.cuda_stream = id(self)

    def wait_stream(self, other):
        pass


class Workspace:
    pass


class ImaginedCuda:
    def __init__(self):
        self.default_stream, self.thread = Stream(), threading.local()
        self.workspaces = {}
        self.capture = None  # The graph being captured.
        self.graphs = weakref.WeakSet()

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.default_stream)

    def is_capturing(self):
        return self.capture is not None and self.capture.stream is self.current_stream()

    def matmul(self, left, right):
        if self.current_stream() not in self.workspaces:
            self.workspaces[self.current_stream()] = workspace = Workspace()
            if self.is_capturing():
                self.capture.memory.workspaces.append(workspace)
        if self.is_capturing():
            self.capture.workspaces.append(weakref.ref(self.workspaces[self.current_stream()]))
        return left @ right


class StreamContext:
    def __init__(self, cuda, stream):
        self.cuda, self.stream = cuda, stream

    def __enter__(self):
        self.before, self.cuda.thread.stream = self.cuda.current_stream(), self.stream

    def __exit__(self, *_):
        self.cuda.thread.stream = self.before


class Pool(CpuPool):
    def __init__(self):
        super().__init__()
        self.workspaces, self.is_recording = [], False


class SpoilableTape(Tape):
    is_spoiled = False

    def __torch_dispatch__(self, *arguments, **options):
        try:
            return super().__torch_dispatch__(*arguments, **options)
        except RuntimeError:
            self.is_spoiled = True
            raise


class Graph:
    stream = None

    def __init__(self, cuda):
        self.cuda, self.workspaces = cuda, []
        cuda.graphs.add(self)

    def capture_begin(self, pool=None, **options):
        assert self.cuda.capture is None, "another capture is under way"
        self.memory, self.stream = pool or Pool(), self.cuda.current_stream()
        assert not self.memory.is_recording, "already recording to this pool"
        self.memory.is_recording, self.cuda.capture = True, self
        self.tape = SpoilableTape(self.memory).__enter__()

    def capture_end(self):
        self.tape.__exit__(None, None, None)
        self.cuda.capture = None
        if self.tape.is_spoiled:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.memory.is_recording = False

    def pool(self):
        return self.memory

    def replay(self):
        assert all(each() for each in self.workspaces), "a workspace has been freed"
        self.tape.replay()

    def __del__(self):
        self.cuda.workspaces.pop(self.stream, None)
        if self.cuda.capture is not None:
            self.cuda.capture.tape.is_spoiled = True


@contextmanager
def imagined_cuda():
    """`graphed` then records CPU tensors through `CudaRecorder`. Effects in a capture run twice."""
    cuda = ImaginedCuda()
    stand_ins = {
        "CUDAGraph": lambda: Graph(cuda),
        "Stream": Stream,
        "stream": lambda stream: StreamContext(cuda, stream),
        "current_stream": cuda.current_stream,
        "is_current_stream_capturing": cuda.is_capturing,
        "device": nullcontext,
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
    }
    with ExitStack() as stack:
        for patch in (
            mock.patch.multiple(torch.cuda, **stand_ins),
            mock.patch.object(torch._C, "_host_emptyCache", lambda: None, create=True),
            mock.patch.object(torch.cuda.graph, "default_capture_stream", None),
            # Leaving it would also switch off a tape that began inside.
            mock.patch.object(torch, "inference_mode", lambda mode=True: nullcontext()),
            mock.patch.object(capture, "clear_cublas_workspaces", cuda.workspaces.clear),
            mock.patch.dict(capture.RECORDERS, cpu=capture.CudaRecorder()),
        ):
            stack.enter_context(patch)
        yield cuda
