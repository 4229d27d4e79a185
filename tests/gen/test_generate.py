"""The generator, for the CPU's kernels and CUDA's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gen.render import generate
from gen.variants import cuda
from gen.variants.dtypes import FLOAT16

ROOT = Path(__file__).parents[2]
EVERYTHING = cuda.Selection()


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def identities(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def run_gen(folder, hash_seed="0"):
    command = [sys.executable, "-m", "gen", "--out", folder]
    environment = {"PYTHONHASHSEED": hash_seed}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_every_run_writes_the_same_files(tmp_path):
    for seed in "12":
        assert run_gen(tmp_path / seed, seed).returncode == 0
    written = texts(tmp_path / "1")
    assert written == texts(tmp_path / "2")
    assert {"cpu_table.cpp", "cuda_table.cpp"} <= written.keys()
    assert {name for name in written if name.endswith(".cu")} == {
        f"cuda_{pass_name}_{dtype}_{dim}.cu"
        for pass_name in ("forward", "backward")
        for dtype in ("float16", "bfloat16")
        for dim in (32, 64, 96, 128, 192, 256)
    }


def test_an_unusable_folder_is_an_error_that_names_it(tmp_path):
    (tmp_path / "file").touch()
    run = run_gen(tmp_path / "file")
    assert run.returncode == 2 and f"cannot write to --out {tmp_path / 'file'}" in run.stderr


def test_only_what_changed_is_rewritten(tmp_path, monkeypatch):
    generate(tmp_path, "x86_64", EVERYTHING)
    (tmp_path / "cpu_table.cpp").write_text("spoilt")
    before = identities(tmp_path)
    monkeypatch.setitem(cuda.TILINGS["backward"], 96, (cuda.Tiling(32, 64, 4),))
    generate(tmp_path, "x86_64", EVERYTHING)
    assert {name for name, now in identities(tmp_path).items() if now != before[name]} == {
        "cpu_table.cpp",
        "cuda_table.cpp",
        "cuda_backward_float16_96.cu",
        "cuda_backward_bfloat16_96.cu",
    }


def test_only_its_own_stale_files_are_removed(tmp_path):
    before = generate(tmp_path, "x86_64", EVERYTHING)
    others = {tmp_path / name for name in ("notes.txt", "cuda_forward_mine.cu", "cpu_mine.cpp")}
    for path in others:
        path.write_bytes(b"\xff by hand")
    (tmp_path / "folder").mkdir()
    after = generate(tmp_path, "aarch64", cuda.Selection((FLOAT16,), (64,)))
    assert set(tmp_path.iterdir()) == {s.path for s in after} | others | {
        tmp_path / "folder",
        tmp_path / "arguments.h",
    }
    assert {source.path.suffix for source in set(before) - set(after)} == {".cpp", ".cu"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_table_declares_exactly_the_kernels_that_are_defined(tmp_path, device):
    generate(tmp_path, "x86_64", EVERYTHING)
    files = {name: text for name, text in texts(tmp_path).items() if name.startswith(device)}
    declared = re.findall(r"^(\w+ \w+\(.*\));$", files.pop(f"{device}_table.cpp"), re.MULTILINE)
    defined = re.findall(r"^(\w+ \w+\(.*\)) \{$", "".join(files.values()), re.MULTILINE)
    assert declared and sorted(declared) == sorted(set(defined)) == sorted(defined)
