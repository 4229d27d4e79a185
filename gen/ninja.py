"""Writes and runs a ninja file. Unlike torch's extension builder, it has flags per file."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from gen.compilers import check_compiler
from gen.files import Source, write_if_changed

CXX_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    "-ffp-contract=fast",  # The kernels write a * b + c and mean one instruction.
    "-fno-math-errno",
    "-Wall",
    "-Wextra",
    "-Werror=switch",  # A new dtype must not pass a switch unhandled.
)

NVCC_FLAGS = (
    "-std=c++17",
    "-O2",
    "-DNDEBUG",
    "-ftz=true",  # Makes exp2f one instruction.
    "-Xfatbin=-compress-all",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra",
)
_NVCC_BYTES = 1 << 30  # Our largest file needs under half of this.

_RULES = """\
rule compile
  command = $compiler $flags -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $in
rule isolate
  command = $compiler $flags $in $out
  description = isolate $out
rule compile_cuda
  command = $compiler $flags -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  pool = nvcc
  description = compile $in
rule link
  command = $compiler $in $flags -o $out
  description = link $out
"""


class Build:
    """An incremental build in one folder.

    It honours CXX, CXXFLAGS, NVCCFLAGS, LDFLAGS, OBJCOPY and MAX_JOBS.
    """

    def __init__(self, folder: Path, compiler: str | None = None) -> None:
        self.folder = folder.resolve()
        self._compiler = compiler or os.environ.get("CXX") or "c++"
        self._statements: list[str] = []

    def compile(self, sources: Iterable[Source], flags: Sequence[str] = ()) -> list[Path]:
        objects = []
        for source in sources:
            target = self._object_for(source)
            all_flags = [*CXX_FLAGS, *_environment_flags("CXXFLAGS"), *flags, *source.flags]
            if not source.only_exports:
                self.add("compile", target, [source.path], all_flags)
            else:
                whole = target.with_suffix(".whole.o")
                self.add("compile", whole, [source.path], [*all_flags, "-fno-lto"])
                self._isolate(target, whole, source.only_exports)
            objects.append(target)
        return objects

    def _isolate(self, target: Path, whole: Path, functions: Sequence[str]) -> None:
        """The linker also merges sections by their group's name, so the groups must go too."""
        kept = [f"--keep-global-symbol=_Z*{len(name)}{name}E*" for name in functions]
        flags = ["--wildcard", *kept, "--remove-section=.group"]
        self.add("isolate", target, [whole], flags, os.environ.get("OBJCOPY") or "objcopy")

    def compile_cuda(
        self, sources: Sequence[Source], nvcc: str, flags: Sequence[str]
    ) -> list[Path]:
        for source in sources:
            all_flags = [*NVCC_FLAGS, *_environment_flags("NVCCFLAGS"), *flags, *source.flags]
            self.add(
                "compile_cuda",
                self._object_for(source),
                [source.path],
                all_flags,
                shlex.quote(nvcc),
            )
        return [self._object_for(source) for source in sources]

    def link(self, name: str, objects: Sequence[Path], flags: Sequence[str] = ()) -> Path:
        self.add("link", self.folder / name, objects, [*flags, *_environment_flags("LDFLAGS")])
        return self.folder / name

    def add(
        self,
        rule: str,
        target: Path,
        inputs: Sequence[Path],
        flags: Sequence[str],
        compiler: str | None = None,
    ) -> None:
        self._statements.append(
            f"build {_path(target)}: {rule} {' '.join(map(_path, inputs))}\n"
            f"  compiler = {(compiler or self._compiler).replace('$', '$$')}\n"
            f"  flags = {shlex.join(flags).replace('$', '$$')}\n"
        )

    def run(self) -> None:
        check_compiler(self._compiler)
        pool = f"pool nvcc\n  depth = {max(1, free_memory() // _NVCC_BYTES)}\n"
        write_if_changed(self.folder / "build.ninja", pool + _RULES + "".join(self._statements))
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([_ninja_program(), "-C", str(self.folder), *jobs], check=True)

    def _object_for(self, source: Source) -> Path:
        return self.folder / "objects" / source.path.parent.name / f"{source.path.stem}.o"


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, within a container's limit. Zero where the system does not say."""
    available = re.search(r"MemAvailable:\s*(\d+) kB", _read_if_present(root / "proc/meminfo"))
    free = int(available[1]) * 1024 if available else 0
    limit = _read_if_present(root / "sys/fs/cgroup/memory.max").strip()
    return min(free, int(limit)) if limit.isdigit() else free


def _read_if_present(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _environment_flags(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def _path(path: Path) -> str:
    return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _ninja_program() -> str:
    try:
        from ninja import BIN_DIR
    except ImportError:
        return "ninja"
    return shutil.which("ninja", path=BIN_DIR) or "ninja"
