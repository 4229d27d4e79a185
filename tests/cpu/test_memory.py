"""The score matrix never exists."""

import subprocess
import sys

import pytest

# Its own process, because the peak only ever rises. VmHWM, since ru_maxrss is inherited.
TRAINING_STEP = """
import re, sys, torch, sdpa

torch.set_num_threads(2)

def kibibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def step(tokens):
    inputs = [torch.randn(1, int(sys.argv[1]), tokens, 64, requires_grad=True) for _ in range(3)]
    before = kibibytes("VmRSS")
    with sdpa.backend("cpu"):
        sdpa.scaled_dot_product_attention(*inputs, dropout_p=0.1).sum().backward()
    growth = kibibytes("VmHWM") - before
    assert all(t.grad.isfinite().all() and t.grad.any() for t in inputs)
    return growth

step(64)
print(step(16_384) / 1024)
"""


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def growth_in_mib(request, heads):
    command = [sys.executable, "-c", TRAINING_STEP, str(heads)]
    return float(subprocess.check_output(command, cwd=request.config.rootpath))


def test_long_training_step_with_dropout_grows_memory_by_under_128_mib(request):
    # The output and three gradients take 32 MiB. The scores would take 2,048.
    assert 32 <= growth_in_mib(request, heads=2) < 128


def test_threads_that_share_a_head_add_into_its_gradients_and_not_into_copies(request):
    # The output and three gradients take 16 MiB. A copy of any one would take 4 more.
    assert 16 <= growth_in_mib(request, heads=1) < 20
