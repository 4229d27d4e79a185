"""The CUDA kernels' variants: pass by type by head dim, each basic and with all options."""

from dataclasses import dataclass

from gen.variants.dtypes import BFLOAT16, FLOAT16, Dtype


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int


# By kernel and head dim, best first. A call takes the first of which a multiprocessor's shared
# memory holds eight warps, or else the last. That one fits the 99 KiB of sm_86 and sm_89.
TILINGS: dict[str, dict[int, tuple[Tiling, ...]]] = {
    "prefill": {
        32: (Tiling(128, 128, 4),),
        64: (Tiling(128, 128, 4),),
        96: (Tiling(128, 64, 4),),
        128: (Tiling(128, 64, 4), Tiling(128, 32, 4)),
        192: (Tiling(128, 64, 8),),
        256: (Tiling(128, 64, 8), Tiling(64, 64, 4)),
    },
    "decode": {
        32: (Tiling(64, 128, 4),),
        64: (Tiling(64, 128, 4),),
        96: (Tiling(64, 128, 4),),
        128: (Tiling(64, 128, 4),),
        192: (Tiling(64, 64, 4),),
        256: (Tiling(64, 64, 4),),
    },
    "backward": {
        32: (Tiling(128, 128, 8), Tiling(64, 128, 8)),
        64: (Tiling(128, 128, 8), Tiling(64, 128, 8)),
        96: (Tiling(64, 128, 8), Tiling(64, 64, 4)),
        128: (Tiling(64, 128, 8), Tiling(64, 64, 8)),
        192: (Tiling(64, 64, 8), Tiling(32, 64, 8)),
        256: (Tiling(64, 64, 8), Tiling(32, 64, 8), Tiling(32, 32, 4)),
    },
}

CUDA_DTYPES = (FLOAT16, BFLOAT16)
HEAD_DIMS = tuple(TILINGS["prefill"])
# The kernels of one pass, type and head dim share a file, since nvcc reads the headers for each.
CUDA_PASSES = {"forward": ("prefill", "decode"), "backward": ("backward",)}


@dataclass(frozen=True)
class CudaVariant:
    kernel: str
    dtype: Dtype
    head_dim: int
    tiling: Tiling
    has_options: bool

    @property
    def name(self) -> str:
        tile = f"{self.tiling.rows}x{self.tiling.keys}"
        kind = "options" if self.has_options else "basic"
        return f"{self.kernel}_{self.dtype.name}_{self.head_dim}_{tile}_{kind}"


@dataclass(frozen=True)
class Selection:
    """The part of the table that one build holds."""

    dtypes: tuple[Dtype, ...] = CUDA_DTYPES
    head_dims: tuple[int, ...] = HEAD_DIMS


def cuda_variants(pass_name: str, dtype: Dtype, head_dim: int) -> list[CudaVariant]:
    return [
        CudaVariant(kernel, dtype, head_dim, tiling, has_options)
        for kernel in CUDA_PASSES[pass_name]
        for tiling in TILINGS[kernel][head_dim]
        for has_options in (False, True)
    ]
