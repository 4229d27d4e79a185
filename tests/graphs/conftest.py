import pytest

from sdpa._graphs.capture import RECORDERS
from tests.support.graphs.cpu_recorder import CpuRecorder
from tests.support.real_gpu import ON_A_GPU


@pytest.fixture
def cpu_recorder(monkeypatch):
    monkeypatch.setitem(RECORDERS, "cpu", CpuRecorder())
    return RECORDERS["cpu"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def device(request):
    """A device on which `graphed` records."""
    if request.param == "cpu":
        request.getfixturevalue("cpu_recorder")
    return request.param
