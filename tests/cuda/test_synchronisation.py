"""The kernels have no race and no stray access, and the emulator would show it if they had."""

import re
import subprocess
from functools import cache

import pytest

from gen.variants.cuda import Selection
from gen.variants.dtypes import FLOAT16
from tests.support.cuda_builds import ROOT
from tests.support.emulator.build import driver_program, needs_emulator
from tests.support.imagined_gpu import A10, A100

pytestmark = needs_emulator

SANITIZED_DIMS = (64, 96, 128, 256)
# This barrier orders only accesses that, as the copies are laid out, one thread makes.
PRECAUTION = "Both have left the tiles that the next keys go to"


def lines_with(pattern):
    return [
        pytest.param(path.name, number, id=f"{path.name}:{number}")
        for path in sorted((ROOT / "csrc" / "cuda").iterdir())
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(pattern, line.partition("//")[0]) and PRECAUTION not in line
    ]


BARRIERS, WAITS = lines_with(r"__syncthreads\("), lines_with(r"cp_async_wait<")


@cache
def drive(sanitizer, dim=64, gpu=A100, backwards=False, bug=()):
    selection = Selection((FLOAT16,), SANITIZED_DIMS if sanitizer else (64,))
    arguments = [dim, gpu.shared_memory, int(backwards), *bug]
    return subprocess.run(
        [driver_program(sanitizer, selection), *map(str, arguments)],
        # Leak checking needs ptrace, which containers often forbid.
        env={"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )


def assert_clean(run):
    assert run.returncode == 0 and not run.stderr, run.stderr
    assert len(run.stdout.splitlines()) == 6


def test_every_barrier_and_wait_is_found():
    assert {"forward.cuh", "backward.cuh"} <= {case.values[0] for case in BARRIERS}
    assert {case.values[0] for case in WAITS} == {"forward.cuh", "backward.cuh"}


def test_results_do_not_depend_on_the_order_of_warps():
    runs = [drive(None, backwards=backwards) for backwards in (False, True)]
    for run in runs:
        assert_clean(run)
    # Only where several blocks add to one dQ does their order count.
    first, second = (
        [line for line in run.stdout.splitlines() if "causal" not in line] for run in runs
    )
    assert first == second


@pytest.mark.parametrize(("file", "line"), BARRIERS + WAITS)
def test_a_removed_barrier_or_wait_changes_the_results(file, line):
    def is_caught(backwards):
        intact = drive(None, backwards=backwards)
        assert_clean(intact)
        return drive(None, backwards=backwards, bug=(file, line)).stdout != intact.stdout

    assert is_caught(False) or is_caught(True)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "backwards"), [(A100, False), (A10, True)], ids=["sm80", "sm86"])
@pytest.mark.parametrize("dim", SANITIZED_DIMS)
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_the_sanitizers_find_nothing(sanitizer, dim, gpu, backwards):
    assert_clean(drive(sanitizer, dim, gpu, backwards))


@pytest.mark.slow
@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_thread_sanitizer_reports_a_removed_barrier(file, line):
    assert "ThreadSanitizer: data race" in drive("thread", bug=(file, line)).stderr


@pytest.mark.slow
def test_address_sanitizer_reports_a_read_past_a_tensor():
    assert "AddressSanitizer: heap-buffer-overflow" in drive("address", bug=("overrun",)).stderr
