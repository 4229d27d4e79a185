"""torch's arithmetic, comparisons and logic. Their derivatives follow from these forms."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sdpa._core.programs.builder import InexpressibleError
from sdpa._core.programs.format import ARITHMETIC, Op
from sdpa._core.programs.values import ELEMENTWISE, Value, as_value, common_dtype, primitive

Operation = Callable[..., Any]
_LARGEST_UNROLLED_POWER = 16


def named(*names: str) -> Callable[[Operation], Operation]:
    def register(operation: Operation) -> Operation:
        ELEMENTWISE.update(dict.fromkeys(names, operation))
        return operation

    return register


def register_all(formulas: dict[str, Operation]) -> None:
    """A key lists the names of one operation."""
    ELEMENTWISE.update({name: form for names, form in formulas.items() for name in names.split()})


@named("where")
def where(condition: Value, input: Any, other: Any) -> Any:
    if condition.dtype != torch.bool:
        raise InexpressibleError(f"where on a condition of {condition.dtype}")
    dtype = common_dtype(input, other)
    choices = [as_value(condition.builder, each, dtype) for each in (input, other)]
    return condition.emit(Op.WHERE, dtype, *choices)


def _scaled(other: Any, alpha: Any) -> Any:
    return other if type(alpha) is int and alpha == 1 else other * alpha


def _is_integral(*operands: Any) -> bool:
    return not common_dtype(*operands).is_floating_point


@named("remainder")
def _remainder(x: Any, other: Any) -> Any:
    if _is_integral(x, other):
        return primitive(Op.REMAINDER, x, other)
    left: Any = primitive(Op.FMOD, x, other)
    return where(_is_past_zero(left, other), left + other, left)


@named("fmod")
def _fmod(x: Any, other: Any) -> Any:
    if _is_integral(x, other):
        return x - other * _divide(x, other, rounding_mode="trunc")
    return primitive(Op.FMOD, x, other)


@named("floor_divide")
def _floor_divide(x: Any, other: Any) -> Any:
    if _is_integral(x, other):
        return primitive(Op.FLOOR_DIV, x, other)
    left: Any = primitive(Op.FMOD, x, other)
    quotient = ((x - left) / other).round() - _is_past_zero(left, other).long()
    return where(quotient.isnan() & (other == 0), x / other, quotient).emit(Op.DETACH, left.dtype)


def _is_past_zero(left: Any, divisor: Any) -> Any:
    """Whether C's remainder has another sign than Python's."""
    return (left != 0) & ((left < 0) ^ (divisor < 0))


@named("div", "divide", "true_divide")
def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return primitive(Op.DIV, x, other)
    if rounding_mode == "floor":
        return _floor_divide(x, other)
    if rounding_mode != "trunc":
        raise InexpressibleError(f"div with rounding_mode={rounding_mode!r}")
    if not _is_integral(x, other):
        return (x / other).trunc()
    quotient = x // other
    return quotient + ((quotient < 0) & (x % other != 0))


@named("pow")
def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Value):
        if _is_integral(x, exponent):
            return _integer_power(x, exponent)
        is_two = type(x) in (int, float) and x == 2
        return exponent.exp2() if is_two else primitive(Op.POW, x, exponent)
    x = x.cast(common_dtype(x, exponent))
    size = abs(exponent) if type(exponent) in (int, float) else None
    if size is None or not (size == 0.5 or size in range(_LARGEST_UNROLLED_POWER + 1)):
        return _integer_power(x, exponent) if _is_integral(x) else primitive(Op.POW, x, exponent)
    if exponent < 0:
        if _is_integral(x):
            raise InexpressibleError("an integer to a negative power")
        return 1 / _power(x, size)
    if size == 0.5:
        return x.sqrt()
    if size <= 1:
        return x if size else as_value(x.builder, 1, x.dtype)
    half = _power(x, int(size) // 2)
    return half * half * x if size % 2 else half * half


def _integer_power(x: Any, exponent: Any) -> Any:
    """By squaring. As in torch, a negative power is zero unless the base is 1 or -1."""
    if type(x) is int and x == 2:
        return 1 << exponent
    builder = (x if isinstance(x, Value) else exponent).builder
    dtype = common_dtype(x, exponent)
    base: Any = as_value(builder, x, torch.int64)
    bits: Any = as_value(builder, exponent, torch.int64)
    power, square = as_value(builder, 1, torch.int64), base
    for bit in range(6):  # Any higher power of a base above 1 overflows.
        power, square = where(bits >> bit & 1 == 1, power * square, power), square * square
    vanishes = ((bits < 0) | ((bits > 63) & (base % 2 == 0))) & (base.abs() != 1)
    return where(vanishes, 0, power).cast(dtype)


@named("clamp", "clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Unlike `maximum`, it gives `x` the whole gradient at a bound."""
    for bound, op, is_past in ((min, Op.MAX, operator.lt), (max, Op.MIN, operator.gt)):
        if bound is None:
            continue
        if _is_integral(x, bound):
            x = primitive(op, x, bound)
        elif isinstance(bound, Value):
            x = where(is_past(x, bound) | bound.isnan(), bound, x)
        else:
            x = where(is_past(x, bound), bound, x)
    return x


def _whole(rounding: Operation) -> Operation:
    return lambda x: rounding(x) if x.dtype.is_floating_point else x


@named("round")
def _round(x: Any, *, decimals: int = 0) -> Any:
    if _is_integral(x) and decimals == 0:
        return x
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).round() * scale
    return (x * scale).round() / scale if decimals else primitive(Op.ROUND, x)


@named("isclose")
def _is_close(
    x: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    gap = (x - other).abs()
    is_near = gap.isfinite() & (gap <= atol + (rtol * other).abs())
    return (x == other) | is_near | (x.isnan() & other.isnan() & equal_nan)


@named("nan_to_num")
def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if _is_integral(x):
        return x
    largest = torch.finfo(x.dtype).max
    x = where(x.isnan(), nan or 0.0, x)
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


@named("full_like", "fill")
def _full_like(x: Value, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Value:
    return as_value(x.builder, fill_value, dtype or x.dtype)


def _as_double(x: Any) -> Any:
    return x.cast(torch.float64) if isinstance(x, Value) else x


def _truth(x: Any) -> Any:
    return x.cast(torch.bool) if isinstance(x, Value) else bool(x)


_INSTRUCTIONS = {
    **dict.fromkeys(["mul", "multiply"], Op.MUL),
    **dict.fromkeys(["abs", "absolute"], Op.ABS),
    **dict.fromkeys(["lt", "less"], Op.LT),
    **dict.fromkeys(["le", "less_equal"], Op.LE),
    **dict.fromkeys(["atan2", "arctan2"], Op.ATAN2),
    **dict.fromkeys(["sigmoid", "expit"], Op.SIGMOID),
    **{name: Op[name[:3].upper()] for name in ("minimum", "maximum")},
    **{f"bitwise_{name}": Op[name.upper()] for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}_shift": Op[f"SHIFT_{name.upper()}"] for name in ("left", "right")},
    **{name: Op[name.upper()] for name in ("eq", "sqrt", "tanh", "erf", "sin", "cos")},
    **{name: Op[name.upper()] for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
}
_FORMULAS: dict[str, Operation] = {
    "add": lambda x, other, *, alpha=1: primitive(Op.ADD, x, _scaled(other, alpha)),
    "sub subtract": lambda x, other, *, alpha=1: primitive(Op.SUB, x, _scaled(other, alpha)),
    "rsub": lambda x, other, *, alpha=1: other - _scaled(x, alpha),
    "neg negative": lambda x: x * -1,
    "clone": lambda x, memory_format=None: x,
    "copy": lambda x, src: as_value(x.builder, src, x.dtype),
    "detach": lambda x: x.emit(Op.DETACH, x.dtype),
    "ne not_equal": lambda x, other: ~(x == other),
    "gt greater": lambda x, other: primitive(Op.LT, other, x),
    "ge greater_equal": lambda x, other: primitive(Op.LE, other, x),
    "logical_and": lambda x, other: _truth(x) & _truth(other),
    "logical_or": lambda x, other: _truth(x) | _truth(other),
    "logical_xor": lambda x, other: _truth(x) ^ _truth(other),
    "logical_not": lambda x: ~_truth(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "masked_fill": lambda x, mask, value: where(mask, as_value(x.builder, value, x.dtype), x),
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "sign sgn": lambda x: ((x > 0).long() - (x < 0).long()).cast(x.dtype),
    "floor": _whole(partial(primitive, Op.FLOOR)),
    "ceil": _whole(lambda x: -(-x).floor()),
    "trunc fix": _whole(lambda x: where(x < 0, x.ceil(), x.floor())),
    "frac": lambda x: x - x.trunc(),
    "square": lambda x: _power(x, 2),
    "softsign": lambda x: x / (1 + x.abs()),
    "signbit": lambda x: (x < 0) | ((x == 0) & (1 / x < 0)),
    "heaviside": lambda x, values: where(x == 0, values, (x > 0).cast(x.dtype)),
    "fmax": lambda x, other: where((x >= other) | other.isnan(), x, other),
    "fmin": lambda x, other: where((x <= other) | other.isnan(), x, other),
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1, value) * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1, value) / tensor2,
    "float_power": lambda x, exponent: _power(_as_double(x), _as_double(exponent)),
    "relu": lambda x: where(x <= 0, 0, x),
    "threshold _threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "zeros_like zero": lambda x, **options: _full_like(x, 0, **options),
    "ones_like": lambda x, **options: _full_like(x, 1, **options),
}


def _instruction(op: Op) -> Operation:
    if ARITHMETIC[op].operands == 1:
        return lambda x: primitive(op, x)
    return lambda x, other: primitive(op, x, other)


ELEMENTWISE.update({name: _instruction(op) for name, op in _INSTRUCTIONS.items()})
register_all(_FORMULAS)
