"""The choice of instruction set at import."""

import os
import subprocess
import sys
import warnings

import pytest

from sdpa import _C
from sdpa._backends.cpu import select_isa


def test_the_variable_is_read_at_import():
    script = "import sdpa; print(sdpa._C.cpu_isa())"
    environment = os.environ | {"SDPA_CPU_ISA": "portable"}
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "portable"


def test_a_bad_value_names_the_good_ones(monkeypatch):
    monkeypatch.setenv("SDPA_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"SDPA_CPU_ISA must be one of .*portable.*got 'mmx'"):
        select_isa()


@pytest.mark.parametrize("available, count", [(["portable"], 1), (["avx2", "portable"], 0)])
def test_only_a_cpu_without_a_fast_path_is_warned(monkeypatch, available, count):
    monkeypatch.delenv("SDPA_CPU_ISA", raising=False)
    monkeypatch.setattr(_C, "cpu_isas", lambda: available)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        select_isa()
    assert ["portable kernels" in str(warning.message) for warning in caught] == [True] * count
