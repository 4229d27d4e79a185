"""The rules of CUDA's capture, on an imagined `torch.cuda` and on the real one."""

import gc
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import sdpa
from tests.support.graphs.calls import counts, double, replaying
from tests.support.graphs.imagined_cuda import imagined_cuda
from tests.support.real_gpu import ON_A_GPU


@pytest.fixture
def imagined():
    with imagined_cuda() as cuda:
        yield cuda
        gc.collect()  # The test's graphs die while their `torch.cuda` is in place.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_A_GPU)], ids=["imagined", "cuda"])
def cuda(request):
    matmul = request.getfixturevalue("imagined").matmul if request.param == "cpu" else torch.matmul
    x = torch.ones(4, device=request.param)
    return SimpleNamespace(device=request.param, matmul=matmul, x=x)


@pytest.mark.parametrize("dropped", [0, 1])
def test_dropping_a_graph_spares_the_workspace_of_another(cuda, dropped):
    # cuBLAS splits so long a sum, and keeps the parts in its workspace.
    x = torch.full((16, 2**15), 2.0**-4, device=cuda.device)
    x = x.bfloat16() if x.is_cuda else x
    steps = [replaying(lambda x: cuda.matmul(x, x.T), x) for _ in range(2)]
    steps.pop(dropped).cache_clear()
    torch.cuda.empty_cache()
    litter = [torch.zeros(2**20 if x.is_cuda else 1, device=cuda.device) for _ in range(32)]
    assert (steps[0](x) == 128).all() and counts(steps[0])[0] == 1
    assert not any(each.any() for each in litter)


class Model:
    @sdpa.graphed
    def step(self, x):
        return x + 1


def abandon_a_model(x):
    """It and its graphed method refer to each other, so only the collector frees its graph."""
    model = Model()
    for _ in range(3):
        model.step(x)
    return [model]


def test_a_graph_may_be_collected_during_a_recording(cuda):
    held = abandon_a_model(cuda.x)

    def collecting(x):
        if torch.cuda.is_current_stream_capturing():
            held.clear()
            gc.collect()
        return x * 2

    assert replaying(collecting, cuda.x)(cuda.x).tolist() == [2] * 4 and not held


def test_a_graph_may_be_collected_during_the_callers_own_capture(cuda):
    held, graph = abandon_a_model(cuda.x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        held.clear()
        gc.collect()
        out = cuda.x * 2
    graph.replay()
    assert out.tolist() == [2] * 4


def test_graphs_are_destroyed_as_soon_as_that_is_safe(imagined):
    x = torch.ones(4)
    first, second = replaying(double, x), replaying(double, x)
    first.cache_clear()
    assert len(imagined.graphs) == 1

    def clearing(x):
        if imagined.is_capturing():
            second.cache_clear()
        return x * 2

    third = replaying(clearing, x)
    assert len(imagined.graphs) == 1 and third(x).tolist() == [2] * 4


def test_the_collector_rests_during_a_capture(cuda):
    """Else it might destroy a graph that is not ours."""
    collecting = []
    replaying(lambda x: collecting.append(gc.isenabled()) or x * 2, cuda.x)
    assert collecting == [True, False] and gc.isenabled()


@pytest.mark.parametrize("calls_before", [0, 1], ids=["would warm up", "would record"])
def test_another_thread_runs_eagerly_during_a_recording(cuda, calls_before):
    other, results = sdpa.graphed(double), []
    for _ in range(calls_before):
        other(cuda.x)

    def waiting_for_a_thread(x):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=lambda: results.append(other(cuda.x)))
            thread.start()
            thread.join()
        return x * 3

    assert replaying(waiting_for_a_thread, cuda.x)(cuda.x).tolist() == [3] * 4
    assert results[0].tolist() == [2] * 4 and counts(other) == (0, calls_before, 1)


FAILED_CAPTURE = """
import pytest, torch, sdpa
step = sdpa.graphed(lambda x, waits: x * (x.sum().item() if waits else 2))
x, stream = torch.ones(4, device=device), torch.cuda.current_stream()
assert [step(x, False).tolist() for _ in range(3)] == [[2] * 4] * 3
step(x, True)
with pytest.raises(RuntimeError, match="captur"):
    step(x, True)
assert torch.cuda.current_stream() == stream
assert step(x, True).tolist() == [4] * 4 and step.cache_info()[:3] == (1, 3, 1)
assert [step(x[:2], False).tolist() for _ in range(3)] == [[2] * 2] * 3
assert step(x, False).tolist() == [2] * 4 and step.cache_info()[:3] == (3, 5, 1)
"""


def test_a_failed_capture_is_not_tried_again_and_spoils_no_other(cuda):
    if cuda.device == "cpu":
        exec(FAILED_CAPTURE, {"device": "cpu"})
    else:  # PyTorch itself may not recover fully.
        subprocess.run([sys.executable, "-c", f"device = 'cuda'{FAILED_CAPTURE}"], check=True)
