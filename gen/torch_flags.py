"""How to compile and link csrc/bindings."""

import importlib.util
from pathlib import Path

# The oldest torch whose stable ABI the binaries keep to.
_TARGET_VERSION = "0x020a000000000000"


def torch_compile_flags() -> list[str]:
    return [f"-DTORCH_TARGET_VERSION={_TARGET_VERSION}", "-isystem", str(_folder() / "include")]


def torch_link_flags() -> list[str]:
    """No rpath: `import torch` has loaded the library before ours asks for it."""
    return ["-shared", f"-L{_folder() / 'lib'}", "-ltorch_cpu"]


def _folder() -> Path:
    """Found without importing torch, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("building sdpa needs torch>=2.10 for its headers: install it first")
    return Path(spec.origin).parent
