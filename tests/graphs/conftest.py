import pytest
import torch

from sdpa._graphs.capture import RECORDERS
from tests.support.graphs.cpu_recorder import CpuRecorder

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def cpu_recorder(monkeypatch):
    monkeypatch.setitem(RECORDERS, "cpu", CpuRecorder())
    return RECORDERS["cpu"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    """A device on which `graphed` records."""
    if request.param == "cpu":
        request.getfixturevalue("cpu_recorder")
    return request.param
