"""setup.py itself builds a part of the CUDA kernels, and the package finds them."""

import os
import subprocess
import sys

import pytest

from tests.support.cuda_builds import BUILDS, ROOT, needs_toolkit, require_toolkit

pytestmark = [needs_toolkit, pytest.mark.slow]

ENVIRONMENT = {
    "SDPA_BUILD_CUDA": "1",
    "SDPA_CUDA_DTYPES": "bfloat16",
    "SDPA_CUDA_HEAD_DIMS": "32",
    "TORCH_CUDA_ARCH_LIST": "7.5 8.6+PTX",
}
SHOW = "from sdpa._backends.cuda import CUDA; print(CUDA.contents)"


def test_a_requested_subset_is_built_and_loaded(tmp_path):
    require_toolkit()
    folders = ["--build-lib", tmp_path, "--build-temp", BUILDS / "setup"]
    command = [sys.executable, "setup.py", "build", *folders]
    subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT, check=True)
    shown = subprocess.check_output([sys.executable, "-c", SHOW], cwd=tmp_path, text=True)
    assert shown.strip() == (
        "Contents(dtypes=(torch.bfloat16,), head_dims=(32,), capabilities=(75, 86), ptx=86)"
    )
