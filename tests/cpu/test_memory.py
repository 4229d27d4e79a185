"""The score matrix never exists."""

import subprocess
import sys

import pytest

# Its own process, because the peak only ever rises. VmHWM, since ru_maxrss is inherited.
TRAINING_STEP = """
import re, torch, sdpa

def kibibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def step(tokens):
    inputs = [torch.randn(1, 2, tokens, 64, requires_grad=True) for _ in range(3)]
    before = kibibytes("VmRSS")
    with sdpa.backend("cpu"):
        sdpa.scaled_dot_product_attention(*inputs, dropout_p=0.1).sum().backward()
    growth = kibibytes("VmHWM") - before
    assert all(t.grad.isfinite().all() and t.grad.any() for t in inputs)
    return growth

step(64)
print(step(16_384) / 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_long_training_step_with_dropout_grows_memory_by_under_128_mib(request):
    command = [sys.executable, "-c", TRAINING_STEP]
    growth = float(subprocess.check_output(command, cwd=request.config.rootpath))
    # The output and three gradients take 32 MiB. The scores would take 2,048.
    assert 32 <= growth < 128
