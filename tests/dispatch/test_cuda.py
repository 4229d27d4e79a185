"""Why the CUDA backend passes over a device or a call."""

from unittest import mock

import pytest
import torch

import sdpa
from sdpa._backends.cuda import CUDA, Contents, CudaBackend, load_library
from sdpa._core.problem import Problem
from tests.support.compare import BF16, F16, F32
from tests.support.imagined_gpu import A10, A100, H100, MI300X, T4, imagined_gpu
from tests.support.inputs import qkv

PARTIAL_BUILD = Contents((F16,), (64, 128), (80,))


def why_not(inputs, gpu=A100, contents=PARTIAL_BUILD, **options):
    backend = CudaBackend("cuda", CUDA.operators, contents)
    with imagined_gpu(backend, gpu):
        return backend.why_not(Problem(*inputs, **options))


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [
        (A100, None),
        (A10, None),
        (T4, "needs an NVIDIA GPU of sm_80 or later, got sm_75"),
        (MI300X, "needs an NVIDIA GPU of sm_80 or later, got gfx942"),
        (H100, "was built for sm_80, got sm_90: see TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_devices(gpu, reason):
    assert why_not(qkv(2, 2, 40, F16), gpu) == reason


def test_machine_code_serves_later_minor_versions_and_ptx_all_later_devices():
    capabilities = (80, 86, 89, 90, 120)
    assert [*filter(Contents((), (), (86,)).runs_on, capabilities)] == [86, 89]
    assert [*filter(Contents((), (), (86,), ptx=86).runs_on, capabilities)] == [86, 89, 90, 120]


def test_calls():
    assert why_not(qkv(2, 2, 64, BF16)) == "takes torch.float16, got torch.bfloat16"
    assert why_not(qkv(2, 2, 64, F32)) == "takes torch.float16, got torch.float32"
    assert why_not(qkv(2, 2, 130, F16)) == "takes head dims up to 128, got 130"
    assert why_not(qkv(2, 2, 64, F16), mask=torch.ones(1, 1, 2, 2)) == "takes no mask"
    endless = [tensor.expand(1, 2, 2**30, 64) for tensor in qkv(1, 1, 64, F16)]
    assert why_not(endless) == "takes lengths up to 1073740800, got 1073741824"


def test_a_missing_or_broken_library_is_a_reason_and_no_error(tmp_path):
    path = tmp_path / "library.so"
    assert "SDPA_BUILD_CUDA=1" in why_not(qkv(2, 2, 64, F16), contents=load_library(path))
    path.write_text("not a library")
    assert "could not be loaded" in why_not(qkv(2, 2, 64, F16), contents=load_library(path))


def test_the_dispatcher_says_why_it_passes_over_an_old_gpu():
    with imagined_gpu(CUDA, T4), mock.patch.object(CUDA, "dtypes", (F16,)):
        assert "sm_80 or later, got sm_75" in sdpa.explain(*qkv(2, 2, 64, F16)).reasons["cuda"]


@pytest.mark.parametrize(
    ("dim", "no_triton", "serves"), [(64, None, True), (80, None, False), (80, "no", True)]
)
def test_a_cache_that_needs_padding_is_left_to_triton(dim, no_triton, serves):
    with mock.patch("sdpa._backends.cuda.why_no_triton", return_value=no_triton):
        reason = why_not(qkv(1, 9, dim, F16), key_ends=torch.tensor([5], dtype=torch.int32))
    assert reason is None if serves else "would copy the whole cache" in reason
