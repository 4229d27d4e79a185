"""A window is linear in time and memory under any mask.

Each test runs in a process of its own, which a quadratic kernel would end: by reading a guarded
page, or by asking for more memory than it may have.
"""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect and /proc")

PRELUDE = """
import ctypes, itertools, mmap, re, resource, torch
from tests.support.compare import assert_close
from tests.support.inputs import HIDINGS, as_mask, qkv
from tests.support.operators import formula, forward, forward_and_backward

torch.manual_seed(0)
torch.set_num_threads(2)
WINDOW = {"window_left": 20, "window_right": 0, "bottom_right": True}

def assert_last_rows_match(got, inputs, mask):
    query, key, value = inputs
    mask = mask.expand(1, 1, query.size(2), key.size(2))[..., -100:, -200:]
    attend = formula(window=(20, 0), align="bottom_right", mask=mask)
    want, _ = attend(query[:, :, -100:], key[:, :, -200:], value[:, :, -200:])
    assert_close(got.out[:, :, -100:], want)
"""

# A map of every cell would take 512 MiB.
LITTLE_MEMORY = """
N = 2**19
inputs = qkv(N, N, 1, heads=1)
forward_and_backward(*qkv(2000, 2000), **WINDOW)  # Starts the threads.
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (320 << 20),) * 2)

for hiding in HIDINGS:
    line = as_mask(torch.arange(2 * N) % 1000 > 250, hiding)
    for strides in itertools.product((0, 1), repeat=2):
        expanded = line.as_strided((1, 1, N, N), (0, 0, *strides))
        if hiding == "-inf" and not all(strides):
            mask = expanded[..., : N if strides[0] else 1, : N if strides[1] else 1]
            got = forward_and_backward(*inputs, mask=mask, needs_mask_grad=True, **WINDOW)
            assert got.grad_mask.shape == mask.shape
        else:
            got = forward(*inputs, mask=expanded, **WINDOW)
        assert_last_rows_match(got, inputs, expanded)
"""

GUARDED_PAGES = """
KEYS, SLACK = 3 * mmap.PAGESIZE, 128
mprotect = ctypes.CDLL(None).mprotect

def guarded(tensor, unreachable):
    memory = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype)
    copy = memory.view(tensor.shape).copy_(tensor)
    pages = unreachable.expand(tensor.shape).reshape(-1, mmap.PAGESIZE // tensor.itemsize).all(1)
    assert pages.any()
    for page in pages.nonzero().flatten().tolist():
        address = ctypes.c_void_p(copy.data_ptr() + page * mmap.PAGESIZE)
        assert mprotect(address, mmap.PAGESIZE, 0) == 0
    return copy

for hiding, rows, by_row in itertools.product(HIDINGS, (3, 1300), (False, True)):
    query, key, value = inputs = qkv(rows, KEYS, 4, heads=1)
    positions = torch.arange(KEYS - rows, KEYS)[:, None]
    far = (torch.arange(KEYS) - positions).abs() > SLACK
    far_from_all = far.all(0)
    visible = (torch.arange(KEYS) + by_row * positions) % 400 > 150
    mask = as_mask(visible[None, None, : rows if by_row else 1], hiding)
    key, value = (guarded(tensor, far_from_all[:, None]) for tensor in (key, value))
    got = forward_and_backward(
        query, key, value, mask=guarded(mask, far if by_row else far_from_all), **WINDOW
    )
    assert_last_rows_match(got, inputs, mask)
"""


def run(request, script):
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + script]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_half_a_million_tokens_fit_in_little_memory(request):
    run(request, LITTLE_MEMORY)


def test_nothing_far_outside_the_window_is_read(request):
    run(request, GUARDED_PAGES)
