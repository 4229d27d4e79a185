"""Launches a kernel in the compiled variant that serves its arguments.

Triton's own launch compiles anew whenever an integer in a tuple becomes 1 or a multiple of 16, as
lengths do, and spends most of a decode step's time finding that out. Here arguments are reduced to
their *kinds*, which keep only what makes a kernel faster. Triton compiles for stand-ins that are
made from the kinds alone, so it can assume nothing else.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from sdpa._kernels.call import ALIGNMENT, View

# Triton concludes nothing from these but their types.
_ANY_INT32, _ANY_INT64, _ANY_FLOAT = 3, 2**32 + 3, 0.5
# Fused, `product * scale - row_max` is not zero at the maximum, and can overflow `exp`.
COMPILER_OPTIONS = {"enable_fp_fusion": False}

_variants: dict[tuple[Any, ...], CompiledKernel] = {}


class Launch(NamedTuple):
    variant: CompiledKernel
    programs: int
    arguments: tuple[Any, ...]

    def run(self) -> None:
        self.variant[self.programs, 1, 1](*self.arguments)


def launch(
    kernel: triton.JITFunction,
    programs: int,
    *arguments: Any,
    num_warps: int = 4,
    num_stages: int | None = None,
    **constants: Any,
) -> Launch:
    """`constants` are the kernel's `tl.constexpr` parameters, which come last."""
    device, kinds = driver.active.get_current_device(), _kinds(arguments)
    key = kernel.fn, device, kinds, num_warps, num_stages, *constants.items()
    variant = _variants.get(key)
    if variant is None:
        options = {"num_warps": num_warps, "num_stages": num_stages, **COMPILER_OPTIONS}
        variant = _variants[key] = kernel.warmup(
            *_stand_in(kinds), grid=(1,), **constants, **options
        )
    launched = Launch(variant, programs, (*arguments, *constants.values()))
    launched.run()
    return launched


@cache
def constant(value: int | str) -> tl.constexpr:
    """`tl.constexpr`, which is slow to make. To this cache, True is 1."""
    return tl.constexpr(value)


def _kinds(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A kind is its own stand-in, or a tuple of a type and what `_stand_in` makes one from."""
    kinds: list[Any] = [type(arguments)]
    for each in arguments:
        if each is None:
            kinds.append(None)
        elif (cls := type(each)) is int or cls is bool:
            kinds.append(_ANY_INT32 if -(2**31) <= each < 2**31 else _ANY_INT64)
        elif cls is View:
            data, batch, head, row, column, width, tile_width, is_aligned = each
            unit = "column" if column == 1 else "row" if row == 1 else None
            is_long = batch | head | row | column >= 2**31
            kinds.append(
                (View, data.dtype, unit, is_long, is_aligned.value, width.value, tile_width.value)
            )
        elif cls is tl.constexpr:
            kinds.append((cls, each.value))
        elif cls is float:
            kinds.append(_ANY_FLOAT)
        elif isinstance(each, tuple):
            kinds.append(_kinds(each))
        elif isinstance(each, torch.Tensor):
            kinds.append((_Pointer, each.dtype))
        elif cls is TensorDescriptor:
            kinds.append((cls, each.base.dtype, *each.block_shape))
        else:
            assert isinstance(each, triton.JITFunction), cls
            kinds.append(each)
    return tuple(kinds)


@dataclass
class _Pointer:
    dtype: torch.dtype
    is_aligned: bool = False

    def data_ptr(self) -> int:
        return ALIGNMENT if self.is_aligned else _ANY_INT32


def _stand_in(kind: Any) -> Any:
    if not isinstance(kind, tuple):
        return kind
    cls, *parts = kind
    if cls is View:
        return _view(*parts)
    if cls is TensorDescriptor:
        dtype, *block = parts
        return TensorDescriptor(_Pointer(dtype, True), block, [*[ALIGNMENT] * 3, 1], block)
    if cls is tuple:
        return tuple(map(_stand_in, parts))
    return cls(*map(_stand_in, parts))


def _view(
    dtype: torch.dtype, unit: str | None, is_long: bool, is_aligned: bool, *widths: int
) -> View:
    stride = (_ANY_INT64 if is_long else _ANY_INT32) * (ALIGNMENT if is_aligned else 1)
    row, column = (1 if axis == unit else stride for axis in ("row", "column"))
    constants = map(tl.constexpr, (*widths, is_aligned))
    return View(_Pointer(dtype, is_aligned), stride, stride, row, column, *constants)
