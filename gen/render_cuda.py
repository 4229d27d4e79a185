"""The CUDA kernels' instantiation files and lookup table."""

from itertools import product
from pathlib import Path

from gen.files import Source, fill
from gen.variants.cuda import CUDA_PASSES, TILINGS, CudaVariant, Selection, cuda_variants


def cuda_sources(folder: Path, selection: Selection) -> dict[Source, str]:
    """Each file with its text, the slowest to compile first."""
    texts, table = {}, []
    head_dims = sorted(selection.head_dims, reverse=True)
    for head_dim, pass_name, dtype in product(head_dims, CUDA_PASSES, selection.dtypes):
        variants = cuda_variants(pass_name, dtype, head_dim)
        table += variants
        texts[Source(folder / f"cuda_{pass_name}_{dtype.name}_{head_dim}.cu")] = fill(
            "cuda_kernels.cu",
            pass_name=pass_name,
            definitions="\n".join(map(_definition, variants)),
        )
    texts[Source(folder / "cuda_table.cpp")] = _table(table)
    return texts


def _signature(variant: CudaVariant) -> str:
    kind = "BackwardKernel" if variant.kernel == "backward" else "ForwardKernel"
    return f"{kind} {variant.name}()"


def _definition(variant: CudaVariant) -> str:
    tiling = variant.tiling
    sizes = f"{variant.head_dim}, {tiling.rows}, {tiling.keys}, {tiling.warps}"
    traits = f"Traits<{variant.dtype.element}, {sizes}, {str(variant.has_options).lower()}>"
    return f"{_signature(variant)} {{\n  return {variant.kernel}_kernel<{traits}>();\n}}\n"


def _table(variants: list[CudaVariant]) -> str:
    entries = {
        kernel: "\n".join(f"          {v.name}()," for v in variants if v.kernel == kernel)
        for kernel in TILINGS
    }
    declarations = "\n".join(f"{_signature(variant)};" for variant in variants)
    return fill("cuda_table.cpp", declarations=declarations, **entries)
