"""Builds the kernel core without torch, under build/core, and runs it."""

import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from gen.files import Source, write_sources
from gen.ninja import Build
from gen.render_cpu import cpu_sources
from gen.variants.cpu import ISAS, Isa
from gen.variants.dtypes import DTYPES, Dtype

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "csrc"
FOLDER = ROOT / "build" / "core"
FLAGS = (f"-I{CSRC}", f"-I{HERE}", "-pthread", "-Werror")

PORTABLE = ISAS[-1]
# Their headers are in cpu/simd here.
MODELS = (Isa("amx_model", base=PORTABLE), Isa("avx512bf16_model", base=PORTABLE))

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def need(program, package):
    if not shutil.which(program):
        pytest.skip(f"needs {program}: on Debian, `apt-get install {package}`")


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, (
        f"{' '.join(done.args)} gave {done.returncode}\n{done.stdout}\n{done.stderr[-6000:]}"
    )
    return done.stdout


def build_program(name, *sources):
    """A small program from name.cpp here, and any other sources."""
    build = Build(FOLDER / name)
    objects = build.compile([Source(HERE / f"{name}.cpp"), *sources], FLAGS)
    program = build.link(name, objects)
    build.run()
    return program


@dataclass(frozen=True)
class Driver:
    """One way to build and run driver.cpp."""

    name: str
    isas: tuple[Isa, ...] = ISAS
    dtypes: tuple[Dtype, ...] = DTYPES
    flags: tuple[str, ...] = ()  # For the code under test. The reference is always optimised.
    link_flags: tuple[str, ...] = ()
    compiler: str | None = None
    machine: str = platform.machine()
    launcher: tuple[str, ...] = ()

    @property
    def folder(self):
        return FOLDER / self.name

    def build(self):
        # The product's own generator, on a shorter table: most of the time goes to compiling.
        with (
            patch.multiple("gen.variants.cpu", ISAS=self.isas, DTYPES=self.dtypes),
            patch("gen.render_cpu.DTYPES", self.dtypes),
        ):
            kernels = cpu_sources(self.folder / "generated", self.machine)
        write_sources(self.folder / "generated", kernels)
        omissions = [] if self.dtypes == DTYPES else ["-Wno-switch"]
        core = [Source(path) for path in sorted((CSRC / "cpu").rglob("*.cpp"))]
        harness = [Source(HERE / f"{name}.cpp") for name in ("driver", "problem", "reference")]

        build = Build(self.folder, self.compiler)
        objects = build.compile([Source(HERE / "allocator.cpp")], FLAGS)
        # The models' vectors are wider than the CPU's, which draws a note about the ABI.
        objects += build.compile([*core, *kernels], [*FLAGS, "-Wno-psabi", *omissions, *self.flags])
        link_flags = ["-pthread", *self.flags, *self.link_flags]
        build.link("driver", [*build.compile(harness, FLAGS), *objects], link_flags)
        if self.dtypes == DTYPES:
            fuzzer = build.compile([Source(HERE / "fuzz_programs.cpp")], FLAGS)
            build.link("fuzz_programs", [*fuzzer, *objects], link_flags)
        build.run()
        return self

    def supported_isas(self):
        return output_of(*self.launcher, self.folder / "driver").split()

    def check(self, isa, problems, most_work=1e8):
        """Runs the problems, and returns the most threads that one of them used."""
        first_seed = os.environ.get("SDPA_FIRST_SEED", 0)
        arguments = isa, first_seed, problems, most_work, *(dtype.name for dtype in self.dtypes)
        words = output_of(*self.launcher, self.folder / "driver", *arguments).split()
        assert words[:2] == [str(problems), "right,"]
        return int(words[-2])

    def fuzz(self, isa, trials):
        """Runs random programs, of which many must run, be refused, and meet a fault."""
        arguments = isa, os.environ.get("SDPA_FIRST_SEED", 0), trials
        counts = output_of(*self.launcher, self.folder / "fuzz_programs", *arguments).split()
        assert len(counts) == 3 and min(map(int, counts)) > trials / 50
