"""The GPU script and benchmark, as far as they run without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import gpu as bench
from scripts.check_gpu import ROOT, Run, Step, check, checks
from tests.support.triton.optional import interpreted, needs_triton

pytestmark = needs_triton


def python_step(name, code, share=1, **options):
    return Step(name, share, [sys.executable, "-c", code], **options)


def test_steps_report_success_failure_and_lateness(tmp_path):
    run, words = Run(tmp_path, 600, dict(os.environ)), "import os; print(os.environ['WORDS'])"
    assert run.passes(python_step("good", words, findings="b", variables={"WORDS": "a\nb"}))
    assert not run.passes(python_step("bad", "raise SystemExit('why')", findings="no such line"))
    assert not run.passes(python_step("slow", "import time; time.sleep(500)", 1e-3, findings="^$"))
    assert not run.passes(Step("absent", 1, ["no-such-program"]))
    verdicts = [outcome.verdict for outcome in run.outcomes.values()]
    assert verdicts == ["passed", "failed", "ran out of time", "skipped"]
    assert (tmp_path / "good.log").read_text() == "a\nb\n"
    report = [line.partition(" (")[0] for line in run.report().splitlines()]
    assert report[:5] == ["```text", "good: passed", "    b", "bad: failed", "    why"]


def steps_run(failing=None, **options):
    run, names = Run(Path(), 600, {}), []
    run.passes = lambda step: names.append(step.name) or step.name != failing
    check(run, with_cuda=True, **options)
    return names[1:]


def test_a_failed_step_stops_no_other():
    later = [step.name for step in checks(ROOT)]
    assert steps_run("build") == ["build", "build-without-cuda", *later]
    assert steps_run("bench") == ["build", "load", *later]


def test_steps_run_alone():
    assert steps_run(chosen=["nccl", "info"]) == ["info", "nccl"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [s for s in checks(ROOT) if "pytest" in s.command], ids=lambda s: s.name
)
def test_each_step_finds_tests_for_a_gpu(step):
    collect = (
        "import sys, pytest, torch, sdpa.distributed; torch.cuda.is_available = lambda: True; "
        "sys.exit(pytest.main([*sys.argv[1:], '--collect-only']))"
    )
    arguments = step.command[step.command.index("pytest") + 1 :]
    done = subprocess.run(
        [sys.executable, "-c", collect, *arguments], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize("mode", ["forward", "backward", "decode"])
def test_the_benchmark_times_only_what_runs_and_agrees(mode, monkeypatch, capsys):
    def wrong(*inputs, **options):
        return -torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

    monkeypatch.setitem(bench.CONTENDERS, "broken", (lambda *_, **__: 1 / 0, torch.enable_grad))
    monkeypatch.setitem(bench.CONTENDERS, "wrong", (wrong, torch.enable_grad))
    monkeypatch.setattr(bench, "CALLS_PER_BURST", 1)
    with interpreted():
        (record,) = bench.report([bench.Case(mode, 1, 1, 1, 20, 16, mode != "decode")], "cpu")
    assert list(record["seconds"]) == ["flash", "triton"]
    assert list(record["absent"]) == ["cudnn", "cuda", "broken", "wrong"]
    assert record["absent"]["broken"].startswith("FAILED: ZeroDivisionError")
    assert record["absent"]["wrong"] == bench.WRONG
    assert f"triton {mode}, dim 16: geometric mean" in capsys.readouterr().out


def test_the_benchmark_goes_on_without_its_baseline(monkeypatch, capsys):
    ours = (bench.CONTENDERS["cuda"][0], torch.enable_grad)
    contenders = {"flash": (lambda *_, **__: 1 / 0, torch.enable_grad), "cpu": ours}
    monkeypatch.setattr(bench, "CONTENDERS", contenders)
    monkeypatch.setattr(bench, "HOST_CALLS_PER_BURST", 1)
    records = [*bench.report(bench.host_cases(), "cpu"), *bench.host_report("cpu")]
    assert [list(record["seconds"]) for record in records] == [["cpu"]] * 6
    assert "decode, microseconds a call: cpu" in capsys.readouterr().out
