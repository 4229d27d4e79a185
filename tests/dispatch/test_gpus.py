"""Which backend serves a GPU call, and the self-check, on imagined GPUs."""

import math
import sys
import threading
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import sdpa
from sdpa._backends import triton
from sdpa._backends.cpu import CPU
from sdpa._backends.cuda import CUDA, Contents, CudaBackend
from sdpa._backends.gpu import devices
from sdpa._backends.pytorch import TORCH
from sdpa._backends.triton import TRITON
from sdpa._core.problem import Problem
from sdpa._dispatch.plan import plan
from sdpa._dispatch.ranking import BACKENDS, PREFERENCE
from tests.support import oracle
from tests.support.compare import BF16, F16, F32, F64, assert_close, leaf, randn
from tests.support.imagined_gpu import (
    A100,
    B200,
    H100,
    MI300X,
    RTX5090,
    T4,
    ImaginedGpus,
    imagined_gpu,
)
from tests.support.inputs import qkv
from tests.support.real_gpu import ON_A_GPU
from tests.support.triton.optional import interpreted, needs_triton

pytestmark = needs_triton


@contextmanager
def machine_with(gpu, **state):
    """CPU tensors count as lying on `gpu`. The CPU's kernels stand in for the CUDA ones."""
    cuda = CudaBackend("cuda", CPU.operators, Contents((F16, BF16), (64, 128), (80,), ptx=80))
    ranking = [cuda if each is CUDA else each for each in PREFERENCE if each is not CPU]
    with ExitStack() as stack:
        stack.enter_context(mock.patch("sdpa._dispatch.plan.PREFERENCE", ranking))
        stack.enter_context(mock.patch("sdpa._api.explanation.PREFERENCE", ranking))
        stack.enter_context(mock.patch.dict(BACKENDS, cuda=cuda))
        stack.enter_context(mock.patch("sdpa._api.dense.try_short_path", lambda *_, **__: None))
        stack.enter_context(imagined_gpu(cuda, gpu, **state))
        stack.enter_context(interpreted(gpu, **state))
        yield cuda


def explain(dtype=F16, dim=64, rows=20, **options):
    return sdpa.explain(*qkv(rows, 20, dim, dtype), **options)


def test_cuda_comes_first_then_triton_then_pytorch():
    with machine_with(A100):
        assert explain(causal=True, softcap=9.0).backend == "cuda"
        assert explain(mask=randn(20, 20)).backend == "triton"
        assert explain(F32).backend == explain(dim=200).backend == "triton"
        assert explain(F64).backend == explain(dim=300).backend == "torch"
        assert explain(F64, softcap=9.0).backend == "reference"


def test_rocm_has_triton_and_an_old_gpu_has_neither():
    with machine_with(MI300X, cudnn=True):
        assert explain().backend == "triton"
    with machine_with(T4):
        explanation = explain()
    assert explanation.backend == "torch"
    assert all("sm_80 or later, got sm_75" in explanation.reasons[n] for n in ("cuda", "triton"))


def test_cudnn_keeps_its_calls_from_hopper_on():
    with machine_with(H100, cudnn=True):
        assert explain().backend == explain(causal=True).backend == "torch"
        assert "cuDNN" in explain().reasons["cuda"] and "cuDNN" in explain().reasons["triton"]
        with sdpa.backend("cuda"):
            assert explain().backend == "cuda"
    for gpu, cudnn in ((H100, False), (A100, True)):
        with machine_with(gpu, cudnn=cudnn):
            assert explain().backend == "cuda"


@pytest.mark.parametrize(
    "options",
    [{"softcap": 9.0}, {"return_lse": True}, {"window": (4, 0)}, {"causal": True, "rows": 2}],
    ids=str,
)
def test_cudnn_is_not_left_what_pytorch_cannot_say_without_a_mask(options):
    with machine_with(H100, cudnn=True):
        assert explain(**options).backend == "cuda"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def test_cudnn_is_left_no_decode_step_and_no_call_of_flash_attn(device):
    query, key, value = (each.to(device) for each in qkv(20, 20, 64, F16))
    in_flash_layout = [each.transpose(1, 2) for each in (query, key, value)]
    calls = [
        lambda: sdpa.scaled_dot_product_attention(query[:, :, :1], key, value),
        lambda: sdpa.flash_attn.flash_attn_func(*in_flash_layout, causal=True),
        lambda: sdpa.flash_attn.flash_attn_with_kvcache(*in_flash_layout),
    ]
    with machine_with(H100, cudnn=True) if device == "cpu" else nullcontext():
        for call in calls:
            with mock.patch.object(TORCH, "run") as left_to_pytorch:
                assert call().isfinite().all()
            left_to_pytorch.assert_not_called()


@pytest.mark.parametrize("dtype", [torch.bool, F16, F32], ids=str)
def test_cudnn_is_left_no_mask(dtype):
    with machine_with(H100, cudnn=True):
        assert explain(mask=torch.ones(20, 20, dtype=dtype)).backend == "triton"


def test_pytorchs_gpu_kernels_never_see_a_mask_wider_than_the_query():
    inputs, mask = [each.to("meta") for each in qkv(4, 4, dtype=BF16)], randn(4, 4).to("meta")
    function = torch.nn.functional.scaled_dot_product_attention
    watching = mock.patch.object(torch.nn.functional, function.__name__, wraps=function)
    with watching as calls, sdpa.backend("torch"):
        assert sdpa.attention(*inputs, mask=mask).dtype == BF16
    assert [tensor.dtype for tensor in calls.call_args.args[:4]] == [F32] * 4


def test_autocast_does_not_round_the_mask_on_the_way_to_pytorch():
    (query, key, value), mask = qkv(1, 4), torch.full((1, 4), torch.finfo(F32).min)
    with torch.autocast("cpu", BF16), sdpa.backend("torch"):
        assert_close(sdpa.attention(query, key, value, mask=mask), value.mean(2, keepdim=True))


def test_pytorch_takes_the_questions_about_cudnn_eagerly_and_compiled():
    def picks_cudnn(*inputs):
        return devices.Gpus().picks_cudnn(H100, Problem(*inputs, 1.0), True)

    def goes_to_pytorch(*inputs):
        return plan(Problem(*inputs, 1.0)).backend.name == "torch"

    def compiled(*inputs, gpu=H100, version=9_15_01):
        torch.compiler.reset()
        with (
            machine_with(gpu),
            mock.patch.object(ImaginedGpus, "picks_cudnn", devices.Gpus.picks_cudnn),
            mock.patch.object(torch.backends.cudnn, "version", return_value=version),
        ):
            ask = torch.compile(goes_to_pytorch, backend="eager", fullgraph=True, dynamic=True)
            return ask(*inputs)

    inputs, halves = qkv(4, 4, kv_heads=1), qkv(4, 4, 64, F16)
    assert not picks_cudnn(*inputs)
    assert compiled(*halves) and compiled(*halves, gpu=B200)
    assert not compiled(*inputs) and not compiled(*qkv(4, 4, 256, F16))
    assert not compiled(*halves, gpu=RTX5090)
    assert not compiled(*halves, version=9_10_02) and not compiled(*halves, version=None)
    with mock.patch.object(torch.backends.cuda, "can_use_cudnn_attention", return_value=True):
        assert not picks_cudnn(*inputs)  # Able is not enough: it must be PyTorch's choice.


def test_a_cpu_call_asks_the_gpu_backends_nothing():
    with mock.patch("sdpa._backends.gpu.backend.GpuBackend.why_not") as asked:
        sdpa.attention(*map(leaf, qkv(4, 4)), softcap=2.0).sum().backward()
    asked.assert_not_called()


@pytest.mark.parametrize(
    ("module", "reason"),
    [(None, "import of triton halted"), (SimpleNamespace(__version__="3.5.1"), "got 3.5.1")],
)
def test_a_missing_or_old_triton_is_passed_over(module, reason):
    uncached = mock.patch.object(triton, "_try_import", triton._try_import.__wrapped__)
    with machine_with(A100), uncached, mock.patch.dict(sys.modules, triton=module):
        explanation = explain(F32)
    assert explanation.backend == "torch"
    assert "needs Triton 3.6" in explanation.reasons["triton"]
    assert reason in explanation.reasons["triton"]


@pytest.mark.parametrize(
    ("hip", "fields", "facts"),
    [
        (None, {"major": 9, "minor": 0, "shared_memory_per_block_optin": 5}, ("sm_90", 90)),
        (
            "7.1",
            {"gcnArchName": "gfx942:sramecc+:xnack-", "shared_memory_per_block": 5},
            ("gfx942", 0),
        ),
    ],
)
def test_facts_come_from_the_device_properties(hip, fields, facts, monkeypatch):
    properties = SimpleNamespace(name="X", multi_processor_count=7, **fields)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert devices._read_facts.__wrapped__(0) == ("X", *facts, 5, 7)


def test_compiled_code_makes_the_same_choice_and_runs_the_self_check():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    def both(query, key, value, mask):
        return sdpa.attention(sdpa.attention(query, key, value), key, value, mask=mask)

    inputs = *qkv(20, 20, 64, F16), randn(20, 20)
    torch.compiler.reset()
    with machine_with(A100, trusted=False) as cuda:
        out = torch.compile(both, backend=record, fullgraph=True, dynamic=True)(*inputs)
        assert list(cuda.faults.values()) == list(TRITON.faults.values()) == [None]
        assert torch.equal(out, both(*inputs))
    assert "sdpa.attention_forward" in graphs[0] and "sdpa.triton_attention_forward" in graphs[0]


# The self-check


def test_it_runs_once_and_draws_none_of_the_caller_s_random_numbers():
    inputs = qkv(5, 5, 64, F16)
    state = torch.get_rng_state()
    with machine_with(A100, trusted=False) as cuda, mock.patch.object(cuda, "run", wraps=cuda.run):
        threads = [threading.Thread(target=sdpa.attention, args=inputs) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert cuda.run.call_count == 2 + 3  # Its two problems, then the calls.
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        FakeTensorMode,
        lambda: torch.device("meta"),
    ],
)
def test_it_ignores_the_caller_s_modes(mode):
    with machine_with(A100, trusted=False) as cuda, mode():
        query = torch.zeros(1, 1, 2, 64, dtype=F16, device="cpu")
        assert cuda.why_not(Problem(query, query, query, 1.0)) is None


class _WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor.clone())
    backward = staticmethod(lambda ctx, grad: grad / 2)


def _crash(out):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("spoil", "finding"),
    [
        (lambda out: out.roll(1, -1), "prefill output"),
        (lambda out: out * math.nan, "prefill output has a relative error of nan"),
        (lambda out: out * (out.shape[2] > 1), "decode output"),
        (_WrongGradient.apply, "prefill query gradient"),
        (_crash, "RuntimeError: no kernel image"),
    ],
)
def test_a_faulty_backend_warns_once_and_the_next_one_serves(spoil, finding):
    inputs = qkv(20, 20, 64, F16)
    with machine_with(A100) as cuda:
        run = cuda.run
        cuda.run = lambda problem: (spoil(run(problem)[0]), run(problem)[1])
        cuda.faults.clear()
        with pytest.warns(RuntimeWarning, match=f"cuda backend failed its self-check.*{finding}"):
            assert_close(sdpa.attention(*inputs), oracle.attention(*inputs))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert explain().backend == "triton"
        with sdpa.backend("cuda"), pytest.raises(RuntimeError, match="failed its self-check"):
            sdpa.attention(*inputs)


def failing(operators):
    """As the C++ operator words it."""
    error = RuntimeError("sdpa: CUDA out of memory. Cannot")
    return mock.patch.object(operators, "_direct_forward", side_effect=error)


def test_running_out_of_memory_is_no_verdict():
    with machine_with(A100, trusted=False) as cuda:
        with failing(cuda.operators), pytest.raises(torch.OutOfMemoryError):
            explain()
        assert not cuda.faults


def test_an_earlier_fault_on_the_device_is_not_called_out_of_memory():
    faulted = {"synchronize": mock.Mock(side_effect=RuntimeError("device-side assert"))}
    with (
        mock.patch.multiple(torch.cuda, is_current_stream_capturing=lambda: False, **faulted),
        failing(CUDA.operators),
        pytest.raises(RuntimeError, match="device-side assert"),
    ):
        CUDA.operators.run_forward(Problem(*[mock.Mock(is_cuda=True)] * 3))


def test_it_waits_for_a_capture_to_end():
    with machine_with(A100, trusted=False, capturing=True) as cuda:
        explanation = explain()
        assert explanation.backend == "torch" and not cuda.faults
        assert "before capturing" in explanation.reasons["cuda"]
        cuda.gpus.capturing = False
        assert explain().backend == "cuda"
        cuda.gpus.capturing = True
        assert explain().backend == "cuda"
