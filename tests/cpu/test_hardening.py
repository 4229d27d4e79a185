"""The kernels among Python threads and forks, short of memory, and in any floating-point mode."""

import ctypes
import ctypes.util
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import pytest
import torch
from torch.utils.data import DataLoader

import sdpa
from tests.support import machine
from tests.support.compare import BF16, DTYPES, F32, F64
from tests.support.inputs import qkv
from tests.support.operators import (
    SCALE,
    assert_identical,
    assert_matches,
    formula,
    forward,
    forward_and_backward,
    named,
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


def results_of(query, key, value):
    """Forward and backward. Unlike `forward_and_backward`, it leaves the shared generator alone."""
    got = forward(query, key, value, window_right=0, bottom_right=True)
    del got.lse  # PyTorch computes it, in the caller's floating-point mode.
    got.grad_query, got.grad_key, got.grad_value, *_ = torch.ops.sdpa.attention_backward(
        *(query, None, got.out, got.row_max, got.row_sum, False, query, key, value, SCALE),
        window_right=0,
        bottom_right=True,
    )
    return got


def mixed_problems():
    sizes = [(1, 3000), (200, 300), (3, 40), (130, 130)]
    return [qkv(rows, keys, 32, dtype) for rows, keys in sizes for dtype in DTYPES]


def test_python_threads_at_once():
    problems, callers = mixed_problems(), 6
    start = Barrier(callers)

    def call_all(first):
        torch.set_num_threads(2)  # OpenMP keeps a count for each thread.
        start.wait()
        order = [(first + step) % len(problems) for step in range(3 * len(problems))]
        return [(index, results_of(*problems[index])) for index in order]

    with machine.threads(2), ThreadPoolExecutor(callers) as executor:
        alone = [results_of(*problem) for problem in problems]
        for results in executor.map(call_all, range(callers)):
            for index, got in results:
                assert_identical(got, alone[index])


def attend_in_worker(inputs):
    with sdpa.backend("cpu"):
        return sdpa.attention(*inputs, causal=True), vars(results_of(*inputs))


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will")
def test_forked_data_loader_workers():
    problems = mixed_problems()
    with machine.threads(1):  # As in a worker.
        want = [attend_in_worker(problem) for problem in problems]
    with machine.threads(2):
        results_of(*qkv(300, 300))  # The parent's pool is running, and does not survive a fork.
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        got = list(DataLoader(problems, batch_size=None, collate_fn=attend_in_worker, **options))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def endless(*shape):
    """A tensor of any size in no memory."""
    return torch.ones(1).expand(shape)


# Sizes beyond any address space, so that no machine grants them.
@pytest.mark.parametrize(
    ("query", "key", "value", "message"),
    [
        ((1, 1, 1 << 30, 8), (1, 1, 4, 8), (1, 1, 4, 1 << 28), "allocate a float32 result"),
        ((1, 1, 64, 1 << 50), (1, 1, 4, 1 << 50), (1, 1, 4, 8), "scratch"),
        ((1, 1, 1, 1 << 54), (1, 1, 4, 1 << 54), (1, 1, 4, 8), "scratch"),
        ((1, 1, 64, 1 << 56), (1, 1, 4, 1 << 56), (1, 1, 4, 8), "scratch"),
    ],
    ids=["result", "tiled_scratch", "decode_scratch", "scratch_beyond_64_bits"],
)
def test_failed_allocation_raises(query, key, value, message, isa):
    with pytest.raises(RuntimeError, match=message):
        forward(endless(*query), endless(*key), endless(*value))
    inputs = qkv(70, 90)
    assert_matches(forward(*inputs), formula(), **named(inputs))


PRELUDE = """
import random, re, resource, torch, sdpa

def mebibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""

# The gradients take 128 MiB, and their float32 sums twice that.
BACKWARD_SHORT_OF_MEMORY = """
torch.set_num_threads(1)
query = torch.ones(1, 1, 16, 64, dtype=torch.bfloat16, requires_grad=True)
key = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16).expand(1, 1, 1 << 19, 64)
with sdpa.backend("cpu"):
    loss = sdpa.attention(query, key, key).sum()
soft, hard = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (int(mebibytes("VmSize") + 256) << 20, hard))
try:
    loss.backward(retain_graph=True)
except RuntimeError as error:
    print(error, query.grad)
resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
loss.backward()
print(bool(query.grad.isfinite().all()))
"""

CHANGING_SHAPES = """
random.seed(0)
torch.set_num_threads(2)
pools = [torch.randn(3, 2, 4, 160, 48).to(d) for d in (torch.float32, torch.bfloat16)]

def call():
    batch, dim = random.randint(1, 2), random.randint(1, 48)
    query, key, value = random.choice(pools)[:, :batch, ..., :dim]
    rows, keys = random.choice([1, random.randint(1, 80)]), random.randint(1, 160)
    inputs = query[:, :, :rows].requires_grad_(), key[:, :2, :keys], value[:, :2, :keys]
    mask = random.choice([None, pools[0][0, 0, 0, :keys, 0] > -1])
    with sdpa.backend("cpu"), torch.set_grad_enabled(random.random() < 0.25):
        out = sdpa.attention(*inputs, mask=mask, causal=True)
        if out.requires_grad:
            out.backward(out)

for calls in (1000, 10_000):
    for _ in range(calls):
        call()
    print(mebibytes("VmRSS"))
"""


AT_THE_EDGE_OF_MEMORY = """
import ctypes, itertools, mmap
pages = torch.frombuffer(mmap.mmap(-1, 17 * mmap.PAGESIZE), dtype=torch.uint8)
readable = pages[: -mmap.PAGESIZE]
fence = ctypes.c_void_p(readable.data_ptr() + len(readable))
assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0

dtypes = torch.float32, torch.float16, torch.float64
for isa, dtype in itertools.product(sdpa._C.cpu_isas(), dtypes):
    sdpa._C.select_cpu_isa(isa)
    for rows, dim in itertools.product((1, 2, 4, 15, 70), (1, 5, 12, 20, 67)):
        edge = readable.view(dtype)[-70 * dim :].view(1, 1, 70, dim).normal_().requires_grad_()
        with sdpa.backend("cpu"):
            out = sdpa.attention(edge[:, :, -rows:], edge, edge)
        assert torch.autograd.grad(out, edge, edge[:, :, -rows:])[0].isfinite().all()
print("survived")
"""


def lines_printed_by(script, request):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.check_output(command, cwd=request.config.rootpath, text=True).splitlines()


@on_linux
def test_backward_short_of_scratch_raises_and_can_be_retried(request):
    failure, retry = lines_printed_by(BACKWARD_SHORT_OF_MEMORY, request)
    assert failure.endswith("cannot allocate the kernel's scratch space None")
    assert retry == "True"


@on_linux
def test_nothing_past_the_last_row_is_read(request):
    assert lines_printed_by(AT_THE_EDGE_OF_MEMORY, request) == ["survived"]


@on_linux
@pytest.mark.slow
def test_memory_is_steady_over_ten_thousand_shapes(request):
    warm, after = map(float, lines_printed_by(CHANGING_SHAPES, request))
    assert after - warm < 4  # MiB: under 420 bytes a call.


def is_denormal(tensor):
    return (tensor != 0) & (tensor.abs() < torch.finfo(tensor.dtype).tiny)


@pytest.mark.parametrize("rows", [1, 100], ids=["decode", "tiled"])
@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
def test_tiny_weights_become_zero_and_never_denormal(dtype, rows, isa):
    """With one-hot values, the output is the weights. Eight heads bring in the pool's threads."""
    keys, least_normal = 256, torch.finfo(dtype).tiny
    bias = torch.linspace(0, 1.25, keys, dtype=F64) * torch.tensor(least_normal, dtype=F64).log()
    mask = bias.to(F64 if dtype == F64 else F32).view(1, 1, 1, keys)
    query, key, _ = qkv(rows, keys, 16, dtype, heads=8)
    value = torch.eye(keys, dtype=dtype).expand(1, 8, keys, keys)
    want = mask.softmax(-1).to(dtype).flatten()
    assert is_denormal(want).any()

    with machine.threads(4):
        got = forward_and_backward(0 * query, key, value, mask=mask, needs_mask_grad=True)
    for name in ("out", "grad_query", "grad_key", "grad_value", "grad_mask"):
        assert not is_denormal(getattr(got, name)).any(), name
    assert not got.out[..., is_denormal(want)].any()
    assert got.out[..., want > 4 * least_normal].all()


def denormals_kept_by_thread():
    """For each of four threads, whether it still computes with denormals."""
    least = torch.ones(4, 1 << 16, dtype=torch.int32).view(F32)
    return (least + least).view(torch.int32).all(1).tolist()


@pytest.fixture
def four_threads():
    with machine.threads(4):
        assert all(denormals_kept_by_thread())  # Starts the pool, which inherits the caller's mode.
        yield


@contextmanager
def flushing_denormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot flush denormals on this CPU")
    try:
        yield denormals_kept_by_thread
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def rounding_down():
    downward = {"x86_64": 0x400, "aarch64": 0x800000, "arm64": 0x800000}[platform.machine()]
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    before = libm.fegetround()
    assert libm.fesetround(downward) == 0
    try:
        yield lambda: (torch.ones(4, 1 << 16) - 1e-20 == 1).all(1).tolist()
    finally:
        libm.fesetround(before)


def test_every_thread_keeps_its_denormals(four_threads, isa):
    for problem in mixed_problems():
        results_of(*problem)
    assert all(denormals_kept_by_thread())


@pytest.mark.parametrize("mode", [flushing_denormals, rounding_down])
def test_the_callers_mode_survives_and_changes_no_result(mode, four_threads, isa):
    # Large queries make denormal keys count, if they are read as they are.
    query, key, value = qkv(1, 9000, 32)
    problems = [qkv(256, 256, 32, heads=4), (query * 1e37, key * 1e-38, value)]
    want = [results_of(*problem) for problem in problems]
    with mode() as unaffected_threads:
        before = unaffected_threads()
        got = [results_of(*problem) for problem in problems]
        assert unaffected_threads() == before
    assert not before[0]
    for pair in zip(got, want, strict=True):
        assert_identical(*pair)
