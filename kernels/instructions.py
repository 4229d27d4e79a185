"""The instructions of a program that take more than one Triton operation.

None is undefined for any operands, because a program also runs on hidden scores and on padding.
The two operands of an integer instruction are both int32 or both int64.
"""

import triton
import triton.language as tl

_INT64_LIMIT = tl.constexpr(2.0**63)


@triton.jit
def from_end_if_negative(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(index < 0, index + size, index)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """On magnitudes, which cannot overflow, and whose quotient needs no remainder to round down."""
    is_negative = (a != 0) & ((a ^ b) < 0)
    dividend = _unsigned(tl.abs(a) - is_negative.to(a.dtype))
    divisor = _unsigned(tl.where(b == 0, 1, tl.abs(b)))
    quotient = (dividend // divisor).to(a.dtype, bitcast=True)
    return tl.where(is_negative, ~quotient, quotient)


@triton.jit
def shift_left(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((b >= 0) & (b <= last), a << (b & last), 0)


@triton.jit
def shift_right(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((b >= 0) & (b <= last), b, last)


@triton.jit
def truncate(x: tl.tensor) -> tl.tensor:
    """To int64. What does not fit, or is NaN, becomes the lowest integer."""
    return tl.where(tl.abs(x) < _INT64_LIMIT, x, -_INT64_LIMIT).to(tl.int64)


@triton.jit
def _unsigned(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32 if x.dtype == tl.int32 else tl.uint64, bitcast=True)
