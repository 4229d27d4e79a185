"""Compiles csrc/cuda for the emulator, with the host's compiler."""

import platform
from functools import cache

import pytest

from gen.cuda_library import CALL_SOURCES
from gen.files import Source, write_sources
from gen.render_arguments import argument_headers
from gen.render_cuda import cuda_sources
from gen.torch_flags import torch_compile_flags, torch_link_flags
from gen.variants.cuda import Selection
from sdpa import _C
from tests.support.cuda_builds import TOOLKIT, cached_build, needs_toolkit

needs_emulator = (
    needs_toolkit
    if platform.system() == "Linux" and "avx2" in _C.cpu_isas()
    else pytest.mark.skip(reason="the emulator needs Linux and AVX2")
)

_MACHINE_FLAGS = ["-mavx2", "-mf16c", "-mfma", "-fcf-protection=none"]
# Kernels reinterpret memory freely, and say where they want a fused multiply-add.
_KERNEL_FLAGS = ["-O1", "-fno-strict-aliasing", "-ffp-contract=off"]


def _toolkit_includes():
    return [f"-isystem{path}" for path in (TOOLKIT.cutlass, *TOOLKIT.folders("-I"))]


def _compile_kernels(build, root, selection, flags=()):
    """The objects of the kernels, their launchers and the emulator; and the include flags."""
    emulator, folder = root / "tests" / "support" / "emulator", build.folder / "generated"
    includes = [f"-I{path}" for path in (emulator / "include", emulator, root / "csrc", folder)]
    includes += _toolkit_includes()

    # The headers take longer than a file's kernels do, so few files include all the others.
    texts = cuda_sources(folder, selection)
    groups = {
        name: sorted(s.path for s in texts if name in s.path.name)
        for name in ("forward", "backward")
    }
    groups["launchers"] = [
        *sorted((root / "csrc" / "cuda").glob("*.cu")),
        folder / "cuda_table.cpp",
    ]
    unities = {
        Source(folder / f"all_{name}.cpp"): "".join(f'#include "{path}"\n' for path in paths)
        for name, paths in groups.items()
    }
    write_sources(folder, texts | unities | argument_headers(folder))
    objects = build.compile(unities, [*includes, *_MACHINE_FLAGS, *_KERNEL_FLAGS, *flags])
    machine = ("scheduler.cpp", "instructions.cpp", "runtime_api.cpp")
    objects += build.compile(
        [Source(emulator / name) for name in machine], includes + _MACHINE_FLAGS
    )
    return objects, includes


@cache
def operator_library():
    """Every variant, behind the operators `torch.ops.sdpa_emulated`."""
    with cached_build("emulator") as (build, root):
        # A GPU faults on a misaligned vector, where the host would not mind.
        flags = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        objects, includes = _compile_kernels(build, root, Selection(), flags)
        bindings = [root / "csrc" / "bindings" / name for name in CALL_SOURCES]
        bindings.append(root / "tests" / "support" / "emulator" / "binding.cpp")
        objects += build.compile(map(Source, bindings), [*includes, *torch_compile_flags(), "-O0"])
        return build.link("emulator.so", objects, [*torch_link_flags(), "-Wl,-Bsymbolic"])


@cache
def driver_program(sanitizer, selection):
    """driver.cpp, under `-fsanitize=<sanitizer>` unless that is None."""
    flags = [f"-fsanitize={sanitizer}", "-g1"] if sanitizer else []
    with cached_build(f"driver-{sanitizer or 'unsanitized'}") as (build, root):
        objects, includes = _compile_kernels(build, root, selection, flags)
        objects += build.compile(
            [Source(root / "tests/support/emulator/driver.cpp")], includes + flags
        )
        return build.link("driver", objects, [*flags, "-pthread"])


def layouts_program():
    """layouts.cpp, which sees CuTe's real headers."""
    with cached_build("layouts") as (build, root):
        sources = [
            Source(root / "tests/support/emulator" / n) for n in ("layouts.cpp", "instructions.cpp")
        ]
        flags = [*_toolkit_includes(), *_MACHINE_FLAGS, "-O0"]
        return build.link("layouts", build.compile(sources, flags))
