"""Builds, benchmarks and tests sdpa on this machine's GPU, offline and within a time limit.

It installs nothing. docs/gpu.md lists what the machine needs.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PASSED, FAILED, LATE, SKIPPED = "passed", "failed", "ran out of time", "skipped"
_SECONDS_TO_STOP = 10  # An interrupted pytest prints what it has found so far.
_MOST_TEST_PROCESSES = 12
_MOST_REPORTED_LINES = 12
_PYTEST_FINDINGS = r"^(FAILED|ERROR) |\d+ (passed|failed)"


@dataclass(frozen=True)
class Step:
    name: str
    share: float  # Of the whole time limit, the most that it may take.
    command: list[str]
    findings: str = r"\S"  # The lines of its log that belong in the report.
    variables: dict[str, str] = field(default_factory=dict)


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    findings: list[str]


class Run:
    """Steps that share a deadline. Each has a log in `folder`."""

    def __init__(self, folder: Path, seconds: float, environment: dict[str, str]) -> None:
        self.folder, self.seconds, self.environment = folder, seconds, environment
        self.deadline = time.monotonic() + seconds - _SECONDS_TO_STOP
        self.outcomes: dict[str, Outcome] = {}

    def passes(self, step: Step) -> bool:
        start, log = time.monotonic(), self.folder / f"{step.name}.log"
        if shutil.which(step.command[0]):
            allowed = min(step.share * self.seconds, self.deadline - start)
            verdict = self._execute(step, log, allowed)
            lines = log.read_text(errors="replace").splitlines()
            findings = [line for line in lines if re.search(step.findings, line)]
            if verdict != PASSED and not findings:
                findings = lines[-3:]
        else:
            verdict, findings = SKIPPED, [f"{step.command[0]} is not on the path"]
        self.outcomes[step.name] = Outcome(verdict, time.monotonic() - start, findings)
        print(f"{step.name} {verdict}", flush=True)
        return verdict == PASSED

    def _execute(self, step: Step, log: Path, seconds: float) -> str:
        with log.open("w") as output:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=self.environment | step.variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that its children can be stopped with it.
            )
        try:
            return FAILED if process.wait(seconds) else PASSED
        except subprocess.TimeoutExpired:
            return LATE
        finally:
            _stop(process)

    def report(self) -> str:
        """In Markdown, to paste into a bug report."""
        lines = []
        for name, (verdict, seconds, findings) in self.outcomes.items():
            lines.append(f"{name}: {verdict} ({seconds:.0f} s)")
            lines += [f"    {line[:160]}" for line in findings[-_MOST_REPORTED_LINES:]]
        return "\n".join(["```text", *lines, "```"])


def _stop(process: subprocess.Popen) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _python(*arguments: str) -> list[str]:
    return [sys.executable, *arguments]


def _pytest(*arguments: str, marks: str = "gpu") -> list[str]:
    return _python("-m", "pytest", "-q", "--tb=short", "-m", marks, *arguments)


def _tests(name: str, share: float, *arguments: str, marks: str = "gpu") -> Step:
    command = _pytest(*arguments, marks=marks)
    if find_spec("xdist"):
        processes = min(os.cpu_count() or 1, _MOST_TEST_PROCESSES)
        # Dealt one by one: the cases that compile most are neighbours.
        command += ["-n", str(processes), "--maxschedchunk=1"]
    return Step(name, share, command, _PYTEST_FINDINGS, {"OMP_NUM_THREADS": "1"})


def _sanitized(tool: str, *options: str) -> Step:
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *options]
    command += _pytest("tests/conformance/test_programs.py::test_each_kernel_on_ragged_tiles")
    # With PyTorch's cache, an access just past a tensor would still lie inside an allocation.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Step(tool, 0.1, command, f"{_PYTEST_FINDINGS}|SUMMARY", variables)


def _build(name: str, share: float, with_cuda: bool) -> Step:
    command = _python("setup.py", "--quiet", "build_ext", "--inplace")
    return Step(name, share, command, r"(?i)error:", {"SDPA_BUILD_CUDA": str(int(with_cuda))})


_HAS_GPU = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'found no GPU')"
_LOADS_CUDA = (
    "import sys; from sdpa._backends.cuda import CUDA; "
    "sys.exit(CUDA.contents if isinstance(CUDA.contents, str) else 0)"
)


def checks(folder: Path) -> list[Step]:
    """What follows the build. The last takes whatever time is left."""
    bench, figures = _python("-m", "bench.gpu"), str(folder / "bench.json")
    apart = [f"tests/conformance/test_{name}.py" for name in ("programs", "functions", "quantized")]
    others = [f"--ignore={path}" for path in apart]
    share = "gpu and not slow"
    return [
        Step("info", 0.1, _python("-m", "sdpa", "info")),
        Step("bench", 0.2, [*bench, "--json", figures], r"^(?!\||Speed)."),
        Step("host-time", 0.05, [*bench, "--host-time"]),
        _tests("programs", 0.15, apart[0], "tests/dispatch", "tests/integrations/test_masks.py"),
        _tests("graphs", 0.1, "tests/graphs"),
        Step("nccl", 0.1, _pytest("tests/distributed/test_scripts.py"), _PYTEST_FINDINGS),
        _sanitized("memcheck"),
        _sanitized("racecheck", "--kernel-name=kns=sdpa"),
        _tests("functions", 0.1, apart[1], marks=share),
        _tests("caches", 0.1, apart[2], "tests/triton/test_cache.py", marks=share),
        _tests("autotune", 0.1, "tests/triton/test_tuning.py"),
        _tests("conformance", 1.0, "tests/conformance", *others, marks=share),
    ]


def is_built(run: Run, with_cuda: bool) -> bool:
    if with_cuda and run.passes(_build("build", 0.5, with_cuda=True)):
        # Later steps would only pass over a library that does not load.
        run.passes(Step("load", 0.1, _python("-c", _LOADS_CUDA)))
        return True
    # Triton's half can be checked without the CUDA kernels.
    return run.passes(_build("build-without-cuda", 0.3, with_cuda=False))


def check(run: Run, with_cuda: bool, chosen: Collection[str] = ()) -> None:
    """Runs the `chosen` steps, or else all. A chosen step may take all the time there is."""
    if not run.passes(Step("gpu", 0.1, _python("-c", _HAS_GPU))):
        return
    if (not chosen or "build" in chosen) and not is_built(run, with_cuda):
        return
    for step in checks(run.folder):
        if not chosen or step.name in chosen:
            run.passes(replace(step, share=1.0) if chosen else step)


def main() -> int:
    names = ["build", *[step.name for step in checks(ROOT)]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=(), help="run just these steps")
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
    check(run, not options.no_cuda, options.only)
    (run.folder / "report.md").write_text(run.report() + "\n")
    print(f"\n{run.report()}\nThe logs are in {run.folder}.")
    return 0 if {each.verdict for each in run.outcomes.values()} <= {PASSED, SKIPPED} else 1


if __name__ == "__main__":
    sys.exit(main())
