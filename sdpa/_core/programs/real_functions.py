"""Functions of real numbers that take several instructions, such as activations."""

import math
from typing import Any

from sdpa._core.programs.builder import InexpressibleError
from sdpa._core.programs.format import Op, arithmetic_dtype
from sdpa._core.programs.operations import Operation, register_all, where
from sdpa._core.programs.values import Value, as_value, common_dtype, primitive

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _rounded_once(formula: Operation) -> Operation:
    """As in torch, integers become floats, and 16-bit floats are computed in float32."""

    def operation(*args: Any, **kwargs: Any) -> Value:
        values = [each for each in (*args, *kwargs.values()) if isinstance(each, Value)]
        dtype = common_dtype(*values, 1.0)
        wide = arithmetic_dtype(dtype)

        def widened(given: Any) -> Any:
            return given.cast(wide) if isinstance(given, Value) else given

        first = as_value(values[0].builder, args[0], wide)
        options = {name: widened(option) for name, option in kwargs.items()}
        return formula(first, *map(widened, args[1:]), **options).cast(dtype)

    return operation


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    if approximate != "none":
        raise InexpressibleError(f"gelu with approximate={approximate!r}")
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _log_add_exp(x: Any, other: Any) -> Any:
    is_first = x > other
    larger, smaller = where(is_first, x, other), where(is_first, other, x)
    gap: Any = where(larger.isinf() & (x == other), 0, smaller - larger)  # It would be NaN.
    return larger + gap.exp().log1p()


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return where(x * beta > threshold, x, _log_add_exp(x * beta, 0) / beta)


def _elu(x: Any, alpha: float = 1) -> Any:
    return where(x > 0, x, alpha * x.clamp(max=0).expm1())


def _hardtanh(x: Any, min_val: float = -1, max_val: float = 1) -> Any:
    """Unlike `clamp`, it has no slope at a bound."""
    low, high = as_value(x.builder, min_val, x.dtype), as_value(x.builder, max_val, x.dtype)
    return where(x <= low, low, where(x >= high, high, x))


def _hypot(x: Any, other: Any) -> Any:
    """Scaled, so that no square overflows."""
    size = x.abs().fmax(abs(as_value(x.builder, other, x.dtype))).detach()
    unit = where((size == 0) | size.isinf(), 1, size)
    return where(size.isinf(), size, ((x / unit).square() + (other / unit).square()).sqrt() * unit)


def _asinh(x: Any) -> Any:
    size = where(x < 0, -x, x)  # `abs` would have no slope at zero.
    result = (size + size * (size / (1 + _hypot(size, 1)))).log1p()
    return where(x.isinf(), x, where(x < 0, -result, result))


def _logit(x: Any, eps: float | None = None) -> Any:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


def _times_log(x: Any, other: Any, op: Op) -> Any:
    """Zero where `x` is, even if the logarithm is not finite."""
    other = as_value(x.builder, other, x.dtype)
    vanishes = (x == 0) & (other <= (0 if op == Op.LOG else -1)) | (x == 0) & other.isinf()
    return x * primitive(op, where(vanishes, int(op == Op.LOG), other))


def _copysign(x: Any, other: Any) -> Any:
    return where(as_value(x.builder, other, x.dtype).signbit(), -x.abs(), x.abs())


def _sinc(x: Any) -> Any:
    """Near zero, the quotient's slope would cancel, so a series takes its place."""
    is_small = x.abs() < 1 / 32
    angle, square = math.pi * where(is_small, 1, x), (math.pi * where(is_small, x, 0)).square()
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    return where(is_small, series, angle.sin() / angle)


_FORMULAS: dict[str, Operation] = {
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "hypot": _hypot,
    "copysign": _copysign,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "ldexp": lambda x, other: x * 2.0**other,
    "log10": lambda x: x.log() / math.log(10),
    "logit": _logit,
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda x, other: _log_add_exp(x * math.log(2), other * math.log(2)) / math.log(2),
    "xlogy": lambda x, other: _times_log(x, other, Op.LOG),
    "xlog1py": lambda x, other: _times_log(x, other, Op.LOG1P),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "tan": lambda x: x.sin() / x.cos(),
    "sinc": _sinc,
    "atan arctan": lambda x: primitive(Op.ATAN2, x, 1),
    "asin arcsin": lambda x: x.atan2(((1 - x) * (1 + x)).sqrt()),
    "acos arccos": lambda x: ((1 - x) * (1 + x)).sqrt().atan2(x),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "asinh arcsinh": _asinh,
    "acosh arccosh": lambda x: (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p(),
    "atanh arctanh": lambda x: (x.log1p() - (-x).log1p()) * 0.5,
    "gelu": _gelu,
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * _softplus(x).tanh(),
    "softplus": _softplus,
    "log_sigmoid logsigmoid": lambda x: -_log_add_exp(-x, 0),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: where(x > 0, x, alpha * (x.clamp(max=0) / alpha).expm1()),
    "selu": lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, lambd=0.5: where(x.abs() <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: where(x.abs() <= lambd, 0, x - x.sign() * lambd),
    "tanhshrink": lambda x: x - x.tanh(),
}

register_all({names: _rounded_once(formula) for names, formula in _FORMULAS.items()})
register_all({"hardtanh": _hardtanh, "relu6": lambda x: _hardtanh(x, 0, 6)})  # Integers stay so.
