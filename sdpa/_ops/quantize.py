"""The operator `quantize`: its fake, and a kernel for any device. The CPU has its own in C++."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa import _C  # noqa: F401  (defines the schema and the CPU kernel)
from sdpa._core.checks import DTYPES, LARGEST_BYTE
from sdpa._ops.refusal import refusing_kernel
from sdpa._ops.vmap import map_by_loop

QUANTIZE = torch.ops.sdpa.quantize.default


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """csrc/cpu/quantize.h and kernels/cache.py give the same bits."""
    check_quantize(x, dtype)
    wide = x.float()
    scales = pad(wide.abs(), (0, 1)).amax(-1) / wide.new_full((), LARGEST_BYTE[dtype])
    scales = scales.masked_fill(scales < torch.finfo(torch.float32).tiny, 0)
    scales = scales.masked_fill(scales.isinf(), torch.nan)
    values = torch.where(scales[..., None] > 0, wide / scales[..., None], 0)
    values = values.round() if dtype == torch.int8 else values
    return values.to(dtype).contiguous(), scales.contiguous()


def check_quantize(x: Tensor, dtype: torch.dtype) -> None:
    if dtype not in LARGEST_BYTE:
        raise RuntimeError(f"dtype must be int8 or float8_e4m3fn, got {dtype}")
    check_floating("x", x)


def check_floating(name: str, x: Tensor) -> None:
    if x.dtype not in DTYPES or x.dim() != 4:
        got = f"{x.dtype} of shape {tuple(x.shape)}"
        raise RuntimeError(f"{name} must be 4-D and floating, got {got}")


def _fake(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    check_quantize(x, dtype)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape[:3], dtype=torch.float32)


_library = torch.library.Library("sdpa", "FRAGMENT")
_library.impl(QUANTIZE, quantize, "CompositeExplicitAutograd")
_library.impl(QUANTIZE, refusing_kernel(QUANTIZE), "Autograd")
torch.library.register_fake(QUANTIZE, _fake, lib=_library)
torch.library.register_vmap(QUANTIZE, partial(map_by_loop, QUANTIZE), lib=_library)
