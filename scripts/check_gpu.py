"""Builds, benchmarks and tests sdpa on this machine's GPU, offline and within a time limit.

It installs nothing. docs/gpu.md lists what the machine needs.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSED = "passed"
_SECONDS_TO_STOP = 10  # An interrupted pytest prints what it has found so far.
_MOST_TEST_PROCESSES = 12


class Run:
    """Steps that share a deadline. Each has a log in `folder`."""

    def __init__(self, folder: Path, seconds: float, environment: dict[str, str]) -> None:
        self.folder, self.seconds, self.environment = folder, seconds, environment
        self.deadline = time.monotonic() + seconds - _SECONDS_TO_STOP
        self.outcomes: dict[str, str] = {}

    def step(self, name: str, share: float, *arguments: str, **variables: str) -> bool:
        """Runs Python with `arguments`, for at most `share` of the whole time limit."""
        start, log = time.monotonic(), self.folder / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self.environment | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that its children can be stopped with it.
            )
            try:
                status = process.wait(min(share * self.seconds, self.deadline - start))
                outcome = "failed" if status else PASSED
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
            finally:
                _stop(process)
        self.outcomes[name] = outcome
        print(f"== {name} {outcome} ({time.monotonic() - start:.0f} s)")
        print(*log.read_text(errors="replace").splitlines()[-60:], sep="\n", flush=True)
        return outcome == PASSED


def _stop(process: subprocess.Popen) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


_LOADS_CUDA = (
    "import sys; from sdpa._backends.cuda import CUDA; "
    "sys.exit(CUDA.contents if isinstance(CUDA.contents, str) else 0)"
)


def check(run: Run, builds_cuda: bool) -> None:
    has_gpu = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'found no GPU')"
    if not run.step("gpu", 0.1, "-c", has_gpu):
        return
    build = "setup.py", "--quiet", "build_ext", "--inplace"
    is_built = builds_cuda and run.step("build", 0.5, *build, SDPA_BUILD_CUDA="1")
    # Triton's half can be checked without the CUDA kernels.
    if not (is_built or run.step("build-without-cuda", 0.2, *build, SDPA_BUILD_CUDA="0")):
        return
    if is_built:  # Later steps would only pass over a library that does not load.
        run.step("load", 0.1, "-c", _LOADS_CUDA)
    run.step("info", 0.1, "-m", "sdpa", "info")
    run.step("bench", 0.25, "-m", "bench.gpu", "--json", str(run.folder / "bench.json"))

    pytest = ["-m", "pytest", "-q", "--tb=short"]
    run.step("graphs", 0.1, *pytest, "tests/graphs")
    if find_spec("xdist"):
        processes = min(os.cpu_count() or 1, _MOST_TEST_PROCESSES)
        # Dealt one by one: the cases that compile most are neighbours.
        pytest += ["-n", str(processes), "--maxschedchunk=1"]
    on_gpu = "tests/conformance", "-m", "gpu and not slow"
    run.step("conformance", 1.0, *pytest, *on_gpu, OMP_NUM_THREADS="1")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cutlass", type=Path, help="a folder that holds cute/ or include/cute/")
    parser.add_argument("--no-cuda", action="store_true", help="check only the Triton kernels")
    parser.add_argument("--minutes", type=float, default=9.5, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for the logs")
    options = parser.parse_args()
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if options.cutlass:
        environment["CUTLASS_DIR"] = str(options.cutlass.resolve())
    options.out.mkdir(parents=True, exist_ok=True)

    run = Run(options.out.resolve(), options.minutes * 60, environment)
    check(run, builds_cuda=not options.no_cuda)
    print("==", ", ".join(f"{name} {outcome}" for name, outcome in run.outcomes.items()))
    return 0 if set(run.outcomes.values()) == {PASSED} else 1


if __name__ == "__main__":
    sys.exit(main())
