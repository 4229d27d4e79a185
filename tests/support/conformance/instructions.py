"""A use of every arithmetic instruction, and operands at the edges of each type."""

import math

import torch

from tests.support.compare import BF16, F16, F32, F64

INTEGER_OPERATIONS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "min": torch.minimum,
    "max": torch.maximum,
    "abs": lambda a, b: a.abs(),
    "eq": lambda a, b: (a == b).long(),
    "lt": lambda a, b: (a < b).long(),
    "le": lambda a, b: (a <= b).long(),
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "not": lambda a, b: ~a,
    "logic": lambda a, b: (((a < 0) ^ (b < 0)) | ((a == 1) & ~(b == 1))).long(),
    "where": lambda a, b: torch.where(a < 3, a, b),
    "floor_div": lambda a, b: a // (b | (b == 0)),
    "remainder": lambda a, b: a % (b | (b == 0)),
    "by_constants": lambda a, b: a // 7 + b % -5 + a // -1 + (a << 20) + (b >> 3) + (b >> 70),
    "shift_left": lambda a, b: a << b,
    "shift_right": lambda a, b: a >> b,
    "long_constants": lambda a, b: (a + (2**40 + 3)) * -(2**33) + b * (2**31 - 1) + -(2**31),
}
REAL_OPERATIONS = {
    **{name: INTEGER_OPERATIONS[name] for name in ("add", "sub", "mul", "min", "max", "abs")},
    "compare": lambda a, b: ((a == b) + 2 * (a < b) + 4 * (a <= b)).to(a.dtype),
    "detach": lambda a, b: a.detach() * b,
    **{name: getattr(torch, name) for name in ("div", "pow", "fmod", "atan2")},
    **{
        name: lambda a, b, name=name: getattr(a, name)()
        for name in (
            *("floor", "round", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p"),
            *("tanh", "sigmoid", "erf", "sin", "cos"),
        )
    },
}
DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES += (F16, BF16, F32, F64)


def integer_pairs(dtype):
    limits = torch.iinfo(dtype)
    numbers = [0, 1, -1, 2, 7, -7, 31, 32, 63, 64, -64, 1000, limits.min, limits.max]
    return torch.cartesian_prod(*[torch.tensor(numbers, dtype=dtype)] * 2).unbind(1)


def real_pairs(dtype):
    numbers = [0.0, -0.0, 1e-6, -1e-6, 0.5, 1.0, -1.0, 1.5, -2.0, 2.5, -3.7, 30.0]
    numbers += [math.inf, -math.inf, math.nan]
    return torch.cartesian_prod(*[torch.tensor(numbers, dtype=dtype)] * 2).unbind(1)
