"""Which C++ compilers can build the kernels."""

import shlex
import shutil
import subprocess

# Older ones lack the AMX intrinsics, or were never tried.
OLDEST = {"gcc": 11, "clang": 14}
_WANTED = f"sdpa needs GCC {OLDEST['gcc']} or later, or Clang {OLDEST['clang']} or later"


def check_compiler(command: str) -> None:
    """Without this, an unsupported compiler fails with pages of errors about vector types."""
    words = shlex.split(command)
    if not shutil.which(words[0]):
        raise RuntimeError(f"{_WANTED}, and did not find '{command}': install one, or set CXX")
    asked = subprocess.run(
        [*words, "-dM", "-E", "-x", "c++", "-"], input="", capture_output=True, text=True
    )
    macros = dict(line.split()[1:3] for line in asked.stdout.splitlines() if len(line.split()) == 3)
    # Clang also defines GCC's macro.
    for family, macro in (("clang", "__clang_major__"), ("gcc", "__GNUC__")):
        if macro in macros:
            if int(macros[macro]) >= OLDEST[family]:
                return
            raise RuntimeError(
                f"{_WANTED}, but '{command}' is {family} {macros[macro]}: name another in CXX"
            )
    raise RuntimeError(f"{_WANTED}, but '{command}' is neither: name another in CXX")
