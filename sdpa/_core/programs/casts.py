"""Casts, and new tensors like a given one. There is one device, and nothing is stored."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa._core.programs.builder import Builder, InexpressibleError
from sdpa._core.programs.values import ON_ARRAYS, Traced, as_value, broadcast

_METHODS = {
    "bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16,
    "int": torch.int32, "long": torch.int64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "float": torch.float32, "double": torch.float64,
}  # fmt: skip


def _to(builder: Builder, x: Any, *targets: Any, copy: bool = False, **named: Any) -> Any:
    """As in torch, a cast that changes nothing gives `x` itself."""
    dtype = x.dtype
    for target in (*targets, *named.values()):
        if isinstance(target, (Traced, Tensor, torch.dtype)):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
        elif isinstance(target, type) or (isinstance(target, str) and "Tensor" in target):
            raise InexpressibleError(f"a cast to {target}")
    if dtype == x.dtype and not copy:
        return x
    return broadcast(builder, lambda element: element.cast(dtype), [x])


def _new_full(
    builder: Builder, x: Any, size: Any, fill_value: Any, *, dtype: Any = None, **placement: Any
) -> Any:
    if size in ((), []):
        return as_value(builder, fill_value, dtype or x.dtype)
    size = size if isinstance(size, (tuple, list)) else [size]
    return torch.full(size, fill_value, dtype=dtype or x.dtype, device=x.device)


def _new_tensor(builder: Builder, x: Any, data: Any, *, dtype: Any = None, **placement: Any) -> Any:
    if isinstance(data, (Traced, Tensor)):
        return data.detach().to(dtype or x.dtype, copy=True)
    if isinstance(data, (tuple, list)):
        return torch.tensor(data, dtype=dtype or x.dtype, device=x.device)
    return as_value(builder, data, dtype or x.dtype)


ON_ARRAYS.update(
    {name: partial(_to, dtype=dtype) for name, dtype in _METHODS.items()},
    **dict.fromkeys(["to", "type_as", "contiguous", "positive"], _to),
    type=lambda builder, x, dtype, **placement: _to(builder, x, dtype),
    new_full=_new_full,
    new_zeros=lambda builder, x, size, **options: _new_full(builder, x, size, 0, **options),
    new_ones=lambda builder, x, size, **options: _new_full(builder, x, size, 1, **options),
    new_tensor=_new_tensor,
)
