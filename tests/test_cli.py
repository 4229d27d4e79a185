"""`python -m sdpa`, run as a user runs it."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests import machine


@pytest.fixture
def cli(request):
    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-m", "sdpa", *arguments],
            cwd=request.config.rootpath,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    return run


def test_info_reports_versions_backends_and_the_forced_isa(cli):
    forced = machine.cpu_isas()[-1]
    result = cli("info", SDPA_CPU_ISA=forced)
    assert result.returncode == 0, result.stderr
    facts = dict(re.findall(r"^([a-z ]+): +(.*)$", result.stdout, re.MULTILINE))
    assert facts["torch"] == torch.__version__
    assert facts["cpu isa"] == forced
    assert facts["available isas"].split(", ") == machine.cpu_isas()
    assert {"cpu", "torch", "reference"} <= set(facts["backends"].split(", "))


def test_demo_runs_every_workload_accurately_on_the_cpu_kernel(cli):
    result = cli("demo")
    assert result.returncode == 0, result.stderr
    rows = re.findall(
        r"^(.+?) +(\w+) +(\S+) +\S+ ms +\S+ ms +[\d.]+x$", result.stdout, re.MULTILINE
    )
    assert len(rows) == 6
    for name, backend, error in rows:
        assert backend == "cpu"
        assert 0 < float(error) < (2.5e-2 if "bfloat16" in name else 1e-4)


@pytest.mark.parametrize("arguments", [(), ("dmeo",)])
def test_a_missing_or_unknown_command_lists_the_real_ones(cli, arguments):
    result = cli(*arguments)
    assert result.returncode == 2
    assert "demo" in result.stderr and "info" in result.stderr
