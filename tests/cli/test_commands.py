"""`python -m sdpa`, run as a user runs it."""

import os
import re
import subprocess
import sys

import pytest
import torch

from sdpa.__main__ import main
from tests.support import machine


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
    result = cli("demo", SDPA_CPU_ISA=machine.cpu_isas()[0])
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
    assert "{demo,info,run}" in result.stderr


SCRIPT = """
import sys, torch
import neighbour
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

for keys in (4, 5, 6):
    attend(torch.randn(1, 2, 1, 8), *torch.randn(2, 1, 2, keys, 8))
x = torch.randn(1, 2, 7, 8, requires_grad=True)
attend(x, x, x, is_causal=True).sum().backward()
with sdpa_kernel(SDPBackend.MATH):
    attend(x, x, x)
tagged = x.detach().as_subclass(neighbour.Tagged)
neighbour.sdpa.attention(tagged, tagged, tagged)
neighbour.sdpa.attention(*[x.detach().to("meta")] * 3, softcap=3.0)
torch.compile(lambda x: attend(x, x, x, x[..., :7]), backend="aot_eager")(x.detach())
torch.compile(neighbour.sdpa.attention, backend="eager", fullgraph=True)(x, x, x, window=(2, 2))
if __name__ == "__main__":
    print(sys.argv[1:])
    sys.exit(3)
"""


def test_run_activates_an_unchanged_script_and_tabulates_its_calls(cli, tmp_path):
    (tmp_path / "neighbour.py").write_text("import sdpa, torch\nclass Tagged(torch.Tensor): pass")
    (tmp_path / "script.py").write_text(SCRIPT)
    result = cli("run", tmp_path / "script.py", "--help", "--", "x")
    assert result.returncode == 3, result.stderr
    assert result.stdout == "['--help', '--', 'x']\n"
    _, *lines = result.stderr.partition("sdpa: attention calls\n")[2].splitlines()
    table = ["|".join(re.split(" {2,}", line)) for line in lines]
    assert table[:4] == [
        "cpu|3|1|4-6|cpu float32",
        "cpu|1|7|7|cpu float32, causal, grad",
        "torch|1|7|7|scaled_dot_product_attention|sdpa_kernel leaves out FLASH_ATTENTION",
        "torch|1|7|7|cpu float32|cpu takes no tensor subclass, got Tagged",
    ]
    assert re.fullmatch(
        r"reference\|1\|7\|7\|meta float32, softcap\|cpu takes CPU.*torch cannot express softcap",
        table[4],
    )
    assert table[5:] == [
        "cpu|compiled|-|-|cpu float32, mask",
        "cpu|compiled|-|-|cpu float32, window, grad",
    ]


def test_run_shows_a_scripts_error_and_still_ends_with_its_report(cli, tmp_path):
    (tmp_path / "script.py").write_text("raise KeyError('lost')")
    result = cli("run", tmp_path / "script.py")
    assert result.returncode == 1
    assert result.stderr.endswith("'lost'\n\nsdpa: no attention call reached this library\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "SCRIPT: must be an existing file, got 'missing.py'"),
        (["-m", "missing.part"], "no module named 'missing.part'"),
        (["-mmissing", "--help"], "no module named 'missing'"),
        (["-m"], "-m: expected one argument"),
        (["--flash-attn"], "one of the arguments SCRIPT -m is required"),
    ],
)
def test_run_names_a_missing_program(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sdpa", "run", *arguments])
    with pytest.raises(SystemExit) as exit:
        main()
    assert exit.value.code and message in f"{exit.value.code}{capsys.readouterr().err}"


WRITTEN_FOR_FLASH_ATTN = """
import multiprocessing, sys, torch
from flash_attn import flash_attn_func

def attend():
    print(flash_attn_func(*torch.ones(3, 1, 5, 2, 8)).sum().item(), flush=True)

if __name__ == "__main__":
    print(sys.argv[0] == __file__, sys.argv[1:])
    attend()
    child = multiprocessing.get_context("spawn").Process(target=attend)
    child.start()
    child.join()
"""


def test_run_takes_a_module_and_lends_flash_attn_to_its_children(cli, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text("import flash_attn")
    (tmp_path / "app/train.py").write_text(WRITTEN_FOR_FLASH_ATTN)
    result = cli("run", "--flash-attn", "-m", "app.train", "-m", "--", PYTHONPATH=str(tmp_path))
    assert result.stdout == "True ['-m', '--']\n80.0\n80.0\n", result.stderr
    assert re.search(r"\ncpu +1 +5 +5 ", result.stderr)
