"""Runs gen/, then compiles sdpa._C and the CUDA library. The metadata lives in pyproject.toml."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))  # Build frontends leave it off, and PyPI has an unrelated `gen`.

from gen import cuda_options  # noqa: E402
from gen.cuda_library import Toolkit, plan_cuda_library  # noqa: E402
from gen.files import Source  # noqa: E402
from gen.ninja import Build  # noqa: E402
from gen.render import generate  # noqa: E402
from gen.torch_flags import torch_compile_flags, torch_link_flags  # noqa: E402

# The oldest Python whose stable ABI the binaries keep to.
PYTHON_TAG = "cp310"
PYTHON_FLAGS = ("-DPy_LIMITED_API=0x030A0000", "-isystem", sysconfig.get_path("include"))

CUDA_LIBRARY = "sdpa._C_cuda"


def sources_in(folder: str) -> list[Source]:
    return [Source(path) for path in sorted((ROOT / "csrc" / folder).glob("*.cpp"))]


def build_cpu_extension(build: Build) -> Path:
    includes = [f"-I{ROOT / 'csrc'}"]
    folder = build.folder / "generated"
    generated = generate(folder, platform.machine())
    binding_flags = [*includes, f"-I{folder}", *PYTHON_FLAGS, *torch_compile_flags()]
    objects = build.compile(sources_in("bindings"), binding_flags)
    objects += build.compile(sources_in("cpu") + sources_in("cpu/programs") + generated, includes)
    link_flags = torch_link_flags()
    if sys.platform == "darwin":
        link_flags += ["-undefined", "dynamic_lookup"]
    library = build.link("_C.so", objects, link_flags)
    build.run()
    return library


def build_cuda_library(build: Build) -> Path:
    """Raises only CompileError, the one failure that setuptools forgives an optional extension."""
    try:
        nvcc, cutlass = cuda_options.find_nvcc(), cuda_options.find_cutlass()
        if nvcc is None or cutlass is None:
            raise RuntimeError(
                "found no CUTLASS headers: install nvidia-cutlass, or set CUTLASS_DIR"
            )
        choices = cuda_options.chosen_variants(), cuda_options.chosen_architectures()
        library = plan_cuda_library(build, ROOT / "csrc", Toolkit(nvcc, cutlass), *choices)
        build.run()
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise CompileError(
            f"the CUDA kernels did not build (SDPA_BUILD_CUDA=0 skips them): {error}"
        ) from error
    return library


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext.name == CUDA_LIBRARY:
            library = build_cuda_library(Build(Path(self.build_temp, "cuda")))
        else:
            library = build_cpu_extension(Build(Path(self.build_temp)))
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # Replaced, not overwritten: a running process may have the old file mapped.
        shutil.copy2(library, draft := target.with_suffix(".draft.so"))
        draft.replace(target)


def builds_cuda() -> bool:
    if not cuda_options.wants_cuda():
        return False
    if cuda_options.find_nvcc() is None:
        warnings.warn("found no nvcc, so sdpa is built without its CUDA kernels", stacklevel=1)
        return False
    return True


extensions = [Extension("sdpa._C", sources=[], py_limited_api=True)]
build_requirements = []
if builds_cuda():
    # Unless it was asked for, its failure leaves a working installation without it.
    is_optional = cuda_options.cuda_request() is None
    extensions.append(Extension(CUDA_LIBRARY, [], py_limited_api=True, optional=is_optional))
    if (
        "egg_info" in sys.argv
        and not os.environ.get("CUTLASS_DIR")
        and not cuda_options.find_cutlass()
    ):
        build_requirements.append("nvidia-cutlass")  # An isolated build is asking what it needs.

setup(
    ext_modules=extensions,
    setup_requires=build_requirements,
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"py_limited_api": PYTHON_TAG}},
)
