"""Triton's real launcher on a stub driver."""

import subprocess
import sys

import pytest

from bench import launch

DECODE = {"rotate_tokens", "append_tokens", "locate_sequences", "decode", "combine"}


def run_module(request, *command):
    return subprocess.run(
        [sys.executable, "-m", *command],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("calls", "kernels"),
    [
        ("inference", {"prefill", *DECODE}),
        pytest.param(
            "everything_else",
            {"query_gradients", "key_gradients", "tangent", "pack_marks", "quantize_tokens"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_driver_gets_the_parameters_that_the_kernel_reads(calls, kernels, request):
    done = run_module(request, "tests.support.triton.parameters", calls)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) >= kernels


def test_the_bound_is_for_each_kernel(capsys):
    kernels = {"three arguments": ["copy"], "step": ["decode", "combine"]}
    assert launch.report({"three arguments": 1.0, "step": 16.0}, kernels)
    assert not launch.report({"three arguments": 1.0, "step": 16.5}, kernels)
    assert capsys.readouterr().out.endswith("Above 8 for each kernel: step\n")


@pytest.mark.slow
def test_the_benchmark_runs(request):
    done = run_module(request, "bench.launch", "--seconds", "0")
    assert all(name in done.stdout for name in launch.CALLS), done.stderr
    assert done.returncode == (not done.stdout.endswith("none\n"))
