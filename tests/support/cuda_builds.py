"""Native builds that tests make for themselves, kept under build/tests and redone by content."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from gen import cuda_options
from gen.cuda_library import Toolkit
from gen.files import write_if_changed
from gen.ninja import Build

ROOT = Path(__file__).parents[2]
BUILDS = ROOT / "build" / "tests"
_MIRRORED = ("csrc/bindings", "csrc/common", "csrc/cuda", "tests/support/emulator")
_SUFFIXES = (".h", ".hpp", ".cuh", ".cpp", ".cu")

_nvcc, _cutlass = cuda_options.find_nvcc(), cuda_options.find_cutlass()
TOOLKIT = Toolkit(_nvcc, _cutlass) if _nvcc and _cutlass else None
_HOW_TO_INSTALL = (
    "needs nvcc and CUTLASS: install the CUDA toolkit, with nvcc on the path or under CUDA_HOME, "
    "and run `pip install nvidia-cutlass` or set CUTLASS_DIR"
)
# In CI a skip would go unnoticed, so there the test runs, and fails in `require_toolkit`.
needs_toolkit = pytest.mark.skipif(
    TOOLKIT is None and not os.environ.get("CI"), reason=_HOW_TO_INSTALL
)


def require_toolkit():
    if TOOLKIT is None:
        pytest.fail(_HOW_TO_INSTALL, pytrace=False)


@contextmanager
def cached_build(name):
    """Gives a `Build`, which runs on leaving, and the root of a mirror of the sources.

    The mirror's timestamps change only with the text, so a checkout or a touch rebuilds nothing.
    """
    require_toolkit()
    folder = BUILDS / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        mirror = folder / "sources"
        current = {
            mirror / path.relative_to(ROOT): path.read_text()
            for part in _MIRRORED
            for path in (ROOT / part).rglob("*")
            if path.suffix in _SUFFIXES
        }
        for path in mirror.rglob("*"):
            if path.is_file() and path not in current:
                path.unlink()
        for path, text in current.items():
            write_if_changed(path, text)
        build = Build(folder)
        yield build, mirror
        build.run()
