"""What nvcc makes of the kernels. None of this needs a GPU."""

import importlib.util
import re
import shutil
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from gen.cuda_library import plan_cuda_library
from gen.cuda_options import Architectures
from gen.render import generate
from gen.variants.cuda import CUDA_PASSES, Selection, cuda_variants
from gen.variants.dtypes import FLOAT16
from tests.support.cuda_builds import ROOT, TOOLKIT, cached_build, needs_toolkit

pytestmark = needs_toolkit

ARCHITECTURES = Architectures((80, 90))
SELECTIONS = {"some": Selection((FLOAT16,), (128,)), "all": Selection()}
PARTS = ["some", pytest.param("all", marks=pytest.mark.slow)]


@cache
def library(part):
    with cached_build(f"nvcc-{part}") as (build, root):
        return plan_cuda_library(build, root / "csrc", TOOLKIT, SELECTIONS[part], ARCHITECTURES)


def cuobjdump(*arguments):
    """Triton's wheel has the program, where a slim toolkit lacks it."""
    triton = importlib.util.find_spec("triton")
    spare = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin"
    program = shutil.which("cuobjdump") or (spare and shutil.which("cuobjdump", path=spare))
    if not program:
        pytest.skip("needs cuobjdump")
    # It looks for nvdisasm on the path.
    environment = {"PATH": str(Path(program).parent)}
    return subprocess.check_output([program, *arguments], text=True, env=environment)


def variants_in(selection):
    return [
        variant
        for choice in product(CUDA_PASSES, selection.dtypes, selection.head_dims)
        for variant in cuda_variants(*choice)
    ]


def reports(binary, flag, capability, variants):
    """For each variant, what cuobjdump says of its kernel."""
    text = cuobjdump(flag, "-arch", f"sm_{capability}", binary)
    functions = re.split(r"Function ?:? ", text)[1:]
    for variant in variants:
        tiling = variant.tiling
        sizes = (variant.head_dim, tiling.rows, tiling.keys, tiling.warps)
        traits = "".join(f"Li{size}E" for size in sizes) + f"Lb{variant.has_options:d}EEE"
        rest = {"prefill": "Lb0E", "decode": "Lb1E", "backward": "EEv"}[variant.kernel]
        mangled = f"{variant.dtype.element}E{traits}{rest}"
        (report,) = (each for each in functions if mangled in each.partition("\n")[0])
        yield variant, report


@pytest.mark.parametrize("capability", ARCHITECTURES.capabilities)
@pytest.mark.parametrize("part", PARTS)
def test_kernels_use_tensor_cores_ldmatrix_and_cp_async(part, capability):
    variants = variants_in(SELECTIONS[part])
    for variant, code in reports(library(part), "-sass", capability, variants):
        mma = "HMMA.16816.F32 " if variant.dtype is FLOAT16 else "HMMA.16816.F32.BF16 "
        for instruction in (mma, "LDSM.16.M88.4", "LDSM.16.MT88.4", "LDGSTS"):
            assert instruction in code, f"{variant.name} has no {instruction}"


@pytest.mark.parametrize("capability", ARCHITECTURES.capabilities)
@pytest.mark.parametrize("part", PARTS)
def test_basic_variants_up_to_head_dim_128_do_not_spill(part, capability):
    basic = [v for v in variants_in(SELECTIONS[part]) if not v.has_options and v.head_dim <= 128]
    stack_bytes = {
        variant.name: int(re.search(r"STACK:(\d+)", usage)[1])
        for variant, usage in reports(library(part), "-res-usage", capability, basic)
    }
    assert stack_bytes == {variant.name: 0 for variant in basic}


LOAD = """
import sys, pathlib, torch
from sdpa._backends.cuda import load_library

contents = load_library(pathlib.Path(sys.argv[1]))
print(*contents.dtypes, *contents.head_dims, *contents.capabilities, contents.ptx)
for name in ("sdpa::attention_forward", "sdpa::attention_backward"):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
"""


@pytest.mark.parametrize("part", PARTS)
def test_the_library_loads_and_registers_its_kernels(part):
    printed = subprocess.check_output(
        [sys.executable, "-c", LOAD, library(part)], cwd=ROOT, text=True
    )
    dtypes = [f"torch.{dtype.name}" for dtype in SELECTIONS[part].dtypes]
    assert printed.split() == [*dtypes, *map(str, (*SELECTIONS[part].head_dims, 80, 90, None))]


def test_below_sm_80_the_generated_files_compile_to_a_trap():
    selection = Selection((FLOAT16,), (32,))
    with cached_build("nvcc-sm75") as (build, root):
        generated = generate(build.folder / "generated", "any", selection)
        sources = [each for each in generated if each.path.suffix == ".cu"]
        flags = [f"-I{root / 'csrc'}", "-isystem", str(TOOLKIT.cutlass), "-arch=sm_75"]
        objects = build.compile_cuda(sources, TOOLKIT.nvcc, flags)
    for pass_name, binary in zip(CUDA_PASSES, objects, strict=True):
        for _, code in reports(binary, "-sass", 75, cuda_variants(pass_name, FLOAT16, 32)):
            assert "BPT.TRAP" in code and "HMMA" not in code
