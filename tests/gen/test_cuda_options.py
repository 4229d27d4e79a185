"""When setup.py builds the CUDA library, and with what."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from gen import cuda_options, ninja
from gen.cuda_options import Architectures, visible_capabilities
from gen.variants.cuda import Selection
from gen.variants.dtypes import BFLOAT16

GIB = 1 << 30
VARIABLES = "SDPA_BUILD_CUDA SDPA_CUDA_DTYPES SDPA_CUDA_HEAD_DIMS TORCH_CUDA_ARCH_LIST CUTLASS_DIR"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """One with nvcc and no GPU, until a test says otherwise."""
    for name in VARIABLES.split():
        monkeypatch.delenv(name, raising=False)
    facts = {"gpus": (), "nvcc": "nvcc"}
    monkeypatch.setattr(cuda_options, "visible_capabilities", lambda: facts["gpus"])
    monkeypatch.setattr(cuda_options, "find_nvcc", lambda: facts["nvcc"])
    return facts


def setup_arguments(command="build_ext"):
    with (
        mock.patch("setuptools.setup") as setup,
        mock.patch.multiple(sys, path=list(sys.path), argv=["setup.py", command]),
    ):
        runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
    return setup.call_args.kwargs


def extensions():
    return {each.name: bool(each.optional) for each in setup_arguments()["ext_modules"]}


@pytest.mark.parametrize(
    ("request_", "gpus", "is_optional"),
    [("", (), None), ("", (75,), None), ("0", (90,), None), ("", (75, 86), True), ("1", (), False)],
)
def test_a_gpu_or_a_request_adds_the_library(monkeypatch, machine, request_, gpus, is_optional):
    monkeypatch.setenv("SDPA_BUILD_CUDA", request_)
    machine["gpus"] = gpus
    cuda = {} if is_optional is None else {"sdpa._C_cuda": is_optional}
    assert extensions() == {"sdpa._C": False} | cuda


@pytest.mark.parametrize("request_", ["", "1"])
def test_a_missing_nvcc_leaves_the_cpu_build(monkeypatch, machine, request_):
    monkeypatch.setenv("SDPA_BUILD_CUDA", request_)
    machine.update(gpus=(90,), nvcc=None)
    with pytest.warns(UserWarning, match="no nvcc"):
        assert extensions() == {"sdpa._C": False}


def test_an_isolated_build_gets_cutlass_only_for_cuda(monkeypatch):
    monkeypatch.setattr(cuda_options, "find_cutlass", lambda: None)
    assert setup_arguments("egg_info")["setup_requires"] == []
    monkeypatch.setenv("SDPA_BUILD_CUDA", "1")
    assert setup_arguments("egg_info")["setup_requires"] == ["nvidia-cutlass"]


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("9.0a", ["90 sm_90"]),
        ("9.0;8.0 8.0", ["80 sm_80", "80 sm_90"]),
        ("7.5 8.6 12.0+PTX", ["75 sm_75", "86 sm_86", "86 sm_120", "86 compute_86"]),
        ("Hopper", ["90 sm_90", "90 compute_90"]),
    ],
)
def test_ptx_is_made_once_for_all_architectures_with_kernels(text, pairs):
    flags = ["-gencode=arch=compute_{},code={}".format(*pair.split()) for pair in pairs]
    assert Architectures.parse(text).flags() == flags


def test_the_list_outranks_the_visible_gpus(monkeypatch, machine):
    assert cuda_options.chosen_architectures() == Architectures((80, 90), keeps_ptx=True)
    machine["gpus"] = (89,)
    assert cuda_options.chosen_architectures() == Architectures((89,), keeps_ptx=True)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    assert cuda_options.chosen_architectures() == Architectures((86,))


def test_the_driver_is_asked_for_each_gpu(monkeypatch):
    gpus = [(9, 0), (8, 6), (9, 0)]

    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda pointer: answer(pointer, len(gpus)),
        cuDeviceGetAttribute=lambda pointer, which, gpu: answer(pointer, gpus[gpu][which - 75]),
    )
    monkeypatch.setattr("ctypes.CDLL", lambda name: driver)
    assert visible_capabilities() == (86, 90)
    driver.cuInit = lambda flags: 100  # CUDA_ERROR_NO_DEVICE
    assert visible_capabilities() == ()


def test_a_subset_of_variants(monkeypatch):
    assert cuda_options.chosen_variants() == Selection()
    monkeypatch.setenv("SDPA_CUDA_DTYPES", "bfloat16")
    monkeypatch.setenv("SDPA_CUDA_HEAD_DIMS", "128, 64")
    assert cuda_options.chosen_variants() == Selection((BFLOAT16,), (64, 128))


@pytest.mark.parametrize("folder", ["", "include"])
def test_cutlass_from_a_given_folder(monkeypatch, tmp_path, folder):
    (tmp_path / "include/cute").mkdir(parents=True)
    (tmp_path / "include/cute/layout.hpp").touch()
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path / folder))
    assert cuda_options.find_cutlass() == tmp_path / "include"


@pytest.mark.parametrize(
    ("variable", "read"),
    [
        ("SDPA_BUILD_CUDA", cuda_options.wants_cuda),
        ("SDPA_CUDA_DTYPES", cuda_options.chosen_variants),
        ("SDPA_CUDA_HEAD_DIMS", cuda_options.chosen_variants),
        ("TORCH_CUDA_ARCH_LIST", cuda_options.chosen_architectures),
        ("CUTLASS_DIR", cuda_options.find_cutlass),
    ],
)
def test_a_bad_value_is_an_error_that_names_its_variable(monkeypatch, variable, read):
    monkeypatch.setenv(variable, "80")
    with pytest.raises(RuntimeError, match=f"{variable} must .* got '80'"):
        read()


@pytest.mark.parametrize(("limit", "free"), [("max", 6 * GIB), (str(2 * GIB), 2 * GIB)])
def test_free_memory_stays_within_a_containers_limit(tmp_path, limit, free):
    files = {"proc/meminfo": f"MemAvailable:  {6 << 20} kB", "sys/fs/cgroup/memory.max": limit}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    assert ninja.free_memory(tmp_path) == free


@pytest.mark.parametrize(("free", "depth"), [(0, 1), (3 * GIB, 3)])
def test_free_memory_and_max_jobs_limit_the_jobs(monkeypatch, tmp_path, free, depth):
    monkeypatch.setenv("MAX_JOBS", "7")
    monkeypatch.setattr(ninja, "free_memory", lambda: free)
    with mock.patch.object(ninja, "subprocess") as spy:
        ninja.Build(tmp_path).run()
    assert spy.run.call_args.args[0][-2:] == ["-j", "7"]
    assert f"pool nvcc\n  depth = {depth}\n" in (tmp_path / "build.ninja").read_text()
