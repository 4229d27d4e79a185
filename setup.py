"""Runs gen/, then compiles sdpa._C. The metadata lives in pyproject.toml."""

import importlib.util
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))  # Build frontends leave it off, and PyPI has an unrelated `gen`.

from gen.files import Source  # noqa: E402
from gen.ninja import Build  # noqa: E402
from gen.render import generate  # noqa: E402

# The oldest Python and torch whose stable ABIs the one binary keeps to.
PYTHON_TAG = "cp310"
ABI_FLAGS = ("-DPy_LIMITED_API=0x030A0000", "-DTORCH_TARGET_VERSION=0x020a000000000000")


def torch_folder() -> Path:
    """Found without importing torch, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("building sdpa needs torch>=2.10 for its headers: install it first")
    return Path(spec.origin).parent


def sources_in(folder: str) -> list[Source]:
    return [Source(path) for path in sorted((ROOT / "csrc" / folder).glob("*.cpp"))]


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        torch = torch_folder()
        build = Build(Path(self.build_temp))
        includes = [f"-I{ROOT / 'csrc'}"]
        binding_flags = [*includes, *ABI_FLAGS]
        for headers in (torch / "include", sysconfig.get_path("include")):
            binding_flags += ["-isystem", str(headers)]

        generated = generate(build.folder / "generated", platform.machine())
        objects = build.compile(sources_in("bindings"), binding_flags)
        objects += build.compile(sources_in("cpu") + generated, includes)
        # No rpath: `import torch` has loaded the library before ours asks for it.
        link_flags = ["-shared", f"-L{torch / 'lib'}", "-ltorch_cpu"]
        if sys.platform == "darwin":
            link_flags += ["-undefined", "dynamic_lookup"]
        library = build.link("_C.so", objects, link_flags)
        build.run()

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # Replaced, not overwritten: a running process may have the old file mapped.
        shutil.copy2(library, draft := target.with_suffix(".draft.so"))
        draft.replace(target)


setup(
    ext_modules=[Extension("sdpa._C", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"py_limited_api": PYTHON_TAG}},
)
