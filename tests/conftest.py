"""Fixtures and settings shared by every test."""

import gc
import os
import sys
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from gen.variants.cpu import ISAS  # noqa: E402
from tests.support import machine  # noqa: E402

BFLOAT16_ISAS = [isa.name for isa in ISAS if isa.base]

# Derandomised, so that a failure repeats. `make test-full` passes --hypothesis-profile=full.
settings.register_profile(
    "seeded",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    # The fixtures that property tests use only select a backend, which examples can share.
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("full", settings.get_profile("seeded"), max_examples=1000)
settings.load_profile("seeded")

# Keeps idle OpenMP workers in the tests' subprocesses from spinning.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Otherwise each subprocess would compile the library's Python anew,
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# and Inductor would build and load a probe for each instruction set that the CPU lists.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Collecting makes millions of objects that last, and the garbage collector would keep walking them.
gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report what is never collected as leaks.


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", machine.cpu_isas(), indirect=True)


def repeats_another_isa(item):
    """Those that only add bfloat16 products run the kernels of their base in other dtypes."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    isa = parameters.get("isa") or str(parameters.get("backend")).removeprefix("cpu-")
    return isa in BFLOAT16_ISAS and parameters.get("dtype", torch.bfloat16) != torch.bfloat16


@pytest.hookimpl(tryfirst=True)  # Before xdist and `-m` read the marks.
def pytest_collection_modifyitems(config, items):
    for item in filter(repeats_another_isa, items):
        item.add_marker(pytest.mark.slow)
    # In a parallel run, tests that share builds or a pool of ranks stay in one process.
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if (folder := item.path.parent.name) in ("cpu_standalone", "distributed", "packaging"):
                item.add_marker(pytest.mark.xdist_group(folder))
            elif folder != "conformance":
                item.add_marker(pytest.mark.xdist_group(f"{folder}.{item.path.stem}"))


@pytest.fixture
def isa(request):
    """Run the test once on each instruction set that this machine has."""
    with machine.cpu_isa(request.param):
        yield request.param


@pytest.fixture
def on_cpu():
    with import_module("sdpa").backend("cpu"):  # Late, so that tests of gen/ need no build.
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def same_dispatch_on_every_cpu(monkeypatch):
    """With AMX-FP16, some calls go to PyTorch. tests/dispatch/test_isa.py covers that rule."""
    if cpu := sys.modules.get("sdpa._backends.cpu"):
        monkeypatch.setattr(cpu.CPU, "left_to_torch", ())
