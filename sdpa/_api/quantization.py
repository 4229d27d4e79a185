"""`sdpa.quantize`."""

import math

import torch
from torch import Tensor

from sdpa._core.checks import DTYPES, LARGEST_BYTE
from sdpa._ops.quantize import QUANTIZE


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`(values, scales)`, such that `x` is about `values * scales[..., None]`.

    `dtype` is `torch.int8` or `torch.float8_e4m3fn`. The scales are float32, one for each row along
    the last dimension. Both results are contiguous, and neither has a gradient.
    """
    if not isinstance(dtype, torch.dtype) or dtype not in LARGEST_BYTE:
        raise RuntimeError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {dtype!r}")
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or x.dim() == 0:
        got = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise RuntimeError(
            f"x must be a float32, bfloat16, float16 or float64 tensor with a dimension, got {got}"
        )
    if x.dim() == 4:
        return QUANTIZE(x.detach(), dtype)
    shape = (1, 1, 1, *x.shape)
    values, scales = QUANTIZE(x.detach().reshape(math.prod(shape[:-3]), *shape[-3:]), dtype)
    return values.view(x.shape), scales.view(x.shape[:-1])
