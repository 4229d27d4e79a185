"""Without nvcc or CUTLASS the CUDA tests skip, except in CI, where they fail."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.cuda_builds import ROOT

# One test for each way of asking for the toolkit.
TESTS = (
    "tests/cuda/test_nvcc.py::test_below_sm_80_the_generated_files_compile_to_a_trap",
    "tests/cuda/test_setup.py",
    "tests/cuda/test_emulator_instructions.py",
    "tests/conformance/test_properties.py::test_attention[cuda-emulated-sm80]",
)
RUN_WITHOUT = """
import sys, pytest
from gen import cuda_options

setattr(cuda_options, "find_" + sys.argv[1], lambda: None)
pytest.main(["-q", "-rs", "-m", "", "-p", "no:cacheprovider", *sys.argv[2:]])
"""


@pytest.mark.skipif(sys.platform != "linux" or os.uname().machine != "x86_64", reason="no emulator")
@pytest.mark.parametrize(
    ("missing", "ci", "outcome"),
    [
        ("nvcc", "", "4 skipped"),
        ("nvcc", "1", "3 failed, 1 error"),
        pytest.param("cutlass", "true", "3 failed, 1 error", marks=pytest.mark.slow),
    ],
)
def test_outcome_and_advice(missing, ci, outcome):
    command = [sys.executable, "-c", RUN_WITHOUT, missing, *TESTS]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"CI": ci}, text=True)
    assert re.search(f"^{outcome} in ", printed, re.MULTILINE), printed
    assert printed.count("pip install nvidia-cutlass") >= len(TESTS), printed
