"""The example and the benchmark run as their users run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.distributed.pool import PATIENCE
from tests.support.real_gpu import ON_A_GPU

ROOT = Path(__file__).parents[2]


def output_of(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(size, *arguments):
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={size}"]
    return output_of(*launcher, *arguments)


@pytest.mark.parametrize(
    "backend", [pytest.param("gloo", marks=pytest.mark.slow), pytest.param("nccl", marks=ON_A_GPU)]
)
def test_every_form_agrees_with_the_oracle_on_a_new_group(backend):
    """NCCL gets one rank for each GPU, up to four."""
    size = min(torch.cuda.device_count(), 4) if backend == "nccl" else 4
    output = torchrun(size, "-m", "tests.support.distributed.on_gpus", backend)
    assert output.count("agrees") == size


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_the_example_follows_the_loss_curve_of_one_process(size):
    output = torchrun(size, "examples/train_sharded.py", "--steps=20", "--length=96")
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    sharded, alone = zip(*[map(float, row) for row in rows], strict=True)
    assert len(rows) == 20 and sharded[-1] < 0.8 * sharded[0]
    assert sharded == pytest.approx(alone, abs=1e-3)


@pytest.mark.slow
def test_the_benchmark_runs():
    output = output_of("-m", "bench.distributed", "--tokens=256", "--width=64", "--seconds=0")
    assert len(re.findall(r"\d\.\d\dx ", output)) == 10
