"""Leaves the sdist and a manylinux wheel in dist/. `make wheel` runs this, on x86-64 Linux.

A binary needs the glibc and libstdc++ that it was built against, or later ones. So this machine's
compiler builds against old ones, which micromamba fetches from conda-forge.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GLIBC, LIBSTDCXX = "2.17", "8.5.0"  # The oldest libstdc++ with all the C++17 that we use.
TRIPLE = "x86_64-conda-linux-gnu"


def old_libraries(prefix: Path) -> dict[str, str]:
    """The variables that make a build use them."""
    sysroot, headers = prefix / TRIPLE / "sysroot", prefix / TRIPLE / "include/c++" / LIBSTDCXX
    if not (sysroot.exists() and headers.exists()):
        if not shutil.which("micromamba"):
            sys.exit("found no micromamba: install it, or pass --native for this machine's glibc")
        packages = [f"sysroot_linux-64={GLIBC}", "kernel-headers_linux-64=3.10"]
        packages += [f"libstdcxx-devel_linux-64={LIBSTDCXX}", f"libstdcxx-ng={LIBSTDCXX}"]
        run("micromamba", "create", "-y", "--no-deps", "-c", "conda-forge", "-p", prefix, *packages)
    includes = [f"-isystem{headers / part}" for part in ("", TRIPLE)]
    libraries = [f"-B{sysroot / 'usr/lib64'}", f"-L{sysroot / 'usr/lib64'}", f"-L{prefix / 'lib'}"]
    return {
        "CXXFLAGS": shlex.join([f"--sysroot={sysroot}", "-nostdinc++", *includes]),
        "LDFLAGS": shlex.join([f"--sysroot={sysroot}", *libraries]),
    }


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, check=True, env=os.environ | variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--native", action="store_true", help="build against this machine's glibc")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", metavar="FOLDER")
    options = parser.parse_args()
    if sys.platform != "linux" or not (options.native or platform.machine() == "x86_64"):
        parser.error("this needs x86-64 Linux, or any Linux with --native; else use cibuildwheel")

    variables = {} if options.native else old_libraries(ROOT / "build" / "old-libraries")
    with tempfile.TemporaryDirectory() as drafts:
        build = sys.executable, "-m", "build", "--no-isolation", "--outdir", drafts
        run(*build, ROOT, SDPA_BUILD_CUDA="0", **variables)
        (sdist,), (wheel,) = Path(drafts).glob("*.tar.gz"), Path(drafts).glob("*.whl")
        # auditwheel gives the oldest tag that the symbols allow. `import torch` loads its library.
        repair = sys.executable, "-m", "auditwheel", "repair", "--exclude", "libtorch_cpu.so"
        run(*repair, "--wheel-dir", options.out, wheel)
        shutil.copy(sdist, options.out)


if __name__ == "__main__":
    main()
