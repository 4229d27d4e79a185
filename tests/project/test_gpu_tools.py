"""The GPU script and benchmark, as far as they run without a GPU."""

import os

import pytest
import torch

from bench import gpu as bench
from scripts.check_gpu import Run, check
from tests.support.triton.optional import interpreted, needs_triton

pytestmark = needs_triton


def test_steps_report_success_failure_and_lateness(tmp_path):
    run = Run(tmp_path, 600, dict(os.environ))
    assert run.step("good", 1, "-c", "import os; print(os.environ['WORD'])", WORD="hello")
    assert not run.step("bad", 1, "-c", "raise SystemExit(3)")
    assert not run.step("slow", 1e-3, "-c", "import time; time.sleep(500)")
    assert list(run.outcomes.values()) == ["passed", "failed", "ran out of time"]
    assert (tmp_path / "good.log").read_text() == "hello\n"


def test_a_failed_cuda_build_still_lets_triton_be_checked(tmp_path):
    run, names = Run(tmp_path, 600, {}), []
    run.step = lambda name, *_, **__: names.append(name) or name != "build"
    check(run, builds_cuda=True)
    assert names[1:] == ["build", "build-without-cuda", "info", "bench", "graphs", "conformance"]


@pytest.mark.parametrize("mode", ["forward", "backward", "decode"])
def test_the_benchmark_times_only_what_runs_and_agrees(mode, monkeypatch, capsys):
    def wrong(*inputs, **options):
        return -torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

    monkeypatch.setitem(bench.CONTENDERS, "wrong", (wrong, torch.enable_grad))
    monkeypatch.setattr(bench, "CALLS_PER_BURST", 1)
    with interpreted():
        (record,) = bench.report([bench.Case(mode, 1, 1, 1, 20, 16, mode != "decode")], "cpu")
    assert list(record["seconds"]) == ["flash", "triton"]
    assert list(record["absent"]) == ["cudnn", "cuda", "wrong"]
    assert record["absent"]["wrong"] == bench.WRONG
    assert f"triton {mode}, dim 16: geometric mean" in capsys.readouterr().out
