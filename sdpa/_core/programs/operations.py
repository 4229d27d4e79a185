"""torch's elementwise operations, as instructions. Their derivatives follow from these forms."""

import math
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


def real(x: Any) -> Any:
    return x if x.dtype.is_floating_point else x.cast(torch.get_default_dtype())


@named("where")
def where(condition: Value, input: Any, other: Any) -> Value:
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
    return where((left != 0) & ((left < 0) ^ (other < 0)), left + other, left)


@named("fmod")
def _fmod(x: Any, other: Any) -> Any:
    if _is_integral(x, other):
        return x - other * _divide(x, other, rounding_mode="trunc")
    return primitive(Op.FMOD, x, other)


@named("floor_divide")
def _floor_divide(x: Any, other: Any) -> Any:
    if _is_integral(x, other):
        return primitive(Op.FLOOR_DIV, x, other)
    return ((x - _remainder(x, other)) / other).round()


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
        if type(x) in (int, float) and x > 0:
            return (real(exponent) * math.log2(x)).exp2() if x != 2 else exponent.exp2()
        return primitive(Op.POW, x, exponent)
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
    if min is not None:
        x = primitive(Op.MAX, x, min) if _is_integral(x, min) else where(x < min, min, x)
    if max is not None:
        x = primitive(Op.MIN, x, max) if _is_integral(x, max) else where(x > max, max, x)
    return x


def _whole(rounding: Operation) -> Operation:
    return lambda x: rounding(x) if x.dtype.is_floating_point else x


@named("gelu")
def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@named("logaddexp")
def _log_add_exp(x: Any, other: Any) -> Any:
    gap: Any = where(x == other, 0, -(x - other).abs())  # Equal infinities have no difference.
    return primitive(Op.MAX, x, other) + gap.exp().log1p()


@named("softplus")
def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return where(x * beta > threshold, x, _log_add_exp(x * beta, 0) / beta)


@named("elu")
def _elu(x: Any, alpha: float = 1) -> Any:
    return where(x > 0, x, alpha * x.clamp(max=0).expm1())


@named("nan_to_num")
def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if _is_integral(x):
        return x
    largest = torch.finfo(x.dtype).max
    x = where(x.isnan(), nan or 0.0, x)
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


@named("to", "type", "type_as")
def _to(x: Value, *targets: Any, dtype: torch.dtype | None = None, **placement: Any) -> Value:
    """There is one device, and nothing is stored."""
    for target in targets:
        if isinstance(target, (Value, torch.dtype)):
            dtype = target.dtype if isinstance(target, Value) else target
        elif not isinstance(target, (torch.device, str, bool)) or "Tensor" in str(target):
            raise InexpressibleError(f"a cast to {target}")
    return x.cast(dtype or x.dtype)


@named("full_like")
def _full_like(x: Value, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Value:
    return as_value(x.builder, fill_value, dtype or x.dtype)


@named("new_full")
def _new_full(x: Value, size: Any, fill_value: Any, **options: Any) -> Value:
    if size not in ((), []):
        raise InexpressibleError(f"a new tensor of shape {size}")
    return _full_like(x, fill_value, **options)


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
_CASTS = {
    "bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16,
    "int": torch.int32, "long": torch.int64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "float": torch.float32, "double": torch.float64,
}  # fmt: skip
# A key lists the names of one operation.
_FORMULAS: dict[str, Operation] = {
    "add": lambda x, other, *, alpha=1: primitive(Op.ADD, x, _scaled(other, alpha)),
    "sub subtract": lambda x, other, *, alpha=1: primitive(Op.SUB, x, _scaled(other, alpha)),
    "rsub": lambda x, other, *, alpha=1: other - _scaled(x, alpha),
    "neg negative": lambda x: x * -1,
    "positive clone contiguous": lambda x, **layout: x,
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
    "round": _whole(partial(primitive, Op.ROUND)),
    "ceil": _whole(lambda x: -(-x).floor()),
    "trunc fix": _whole(lambda x: where(x < 0, x.ceil(), x.floor())),
    "frac": lambda x: x - x.trunc(),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "hypot": lambda x, other: (x * x + other * other).sqrt(),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "log10": lambda x: x.log() / math.log(10),
    "tan": lambda x: x.sin() / x.cos(),
    "atan arctan": lambda x: primitive(Op.ATAN2, x, 1),
    "asin arcsin": lambda x: x.atan2(((1 - x) * (1 + x)).sqrt()),
    "acos arccos": lambda x: ((1 - x) * (1 + x)).sqrt().atan2(x),
    "sinh": lambda x: (x.expm1() - (-real(x)).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-real(x)).exp()) * 0.5,
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "silu": lambda x: x * x.sigmoid(),
    "log_sigmoid logsigmoid": lambda x: -_log_add_exp(-x, 0),
    "zeros_like": lambda x, **options: _full_like(x, 0, **options),
    "ones_like": lambda x, **options: _full_like(x, 1, **options),
    "new_zeros": lambda x, size, **options: _new_full(x, size, 0, **options),
    "new_ones": lambda x, size, **options: _new_full(x, size, 1, **options),
    "new_tensor": lambda x, data, **options: _full_like(x, data, **options),
}


def _instruction(op: Op) -> Operation:
    if ARITHMETIC[op].operands == 1:
        return lambda x: primitive(op, x)
    return lambda x, other: primitive(op, x, other)


ELEMENTWISE.update({name: _instruction(op) for name, op in _INSTRUCTIONS.items()})
ELEMENTWISE.update({name: partial(_to, dtype=dtype) for name, dtype in _CASTS.items()})
ELEMENTWISE.update({name: form for names, form in _FORMULAS.items() for name in names.split()})
