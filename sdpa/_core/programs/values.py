"""Stand-ins for tensors, which emit instructions while a function is traced."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from sdpa._core.programs.builder import Builder, InexpressibleError
from sdpa._core.programs.format import (
    ARITHMETIC,
    COMPARISONS,
    DTYPES,
    Instruction,
    Op,
    arithmetic_dtype,
    constant,
)

# By torch's name. operations.py fills in the first, and arrays.py the second.
ELEMENTWISE: dict[str, Callable[..., Any]] = {}
ON_ARRAYS: dict[str, Callable[..., Any]] = {}

_LONGEST_ARRAY = 512  # That is unrolled.


class Traced:
    """Takes a tensor's operators and methods, and torch's functions."""

    builder: Builder
    dtype: torch.dtype
    shape: torch.Size

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.where:
            args = (args[1], args[0], *args[2:])
        name = function.__name__.split(".")[0]
        if getattr(function, "__module__", "") and "_ops." in function.__module__:
            name = name if function.__module__.endswith(".aten") else str(function)
        return apply(name.removeprefix("special_").removeprefix("linalg_"), *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if not callable(getattr(Tensor, name)):
            raise InexpressibleError(name)
        if name == "where":  # The one method whose function takes the tensor second.
            return lambda condition, other: apply(name, condition, self, other)
        return lambda *args, **kwargs: apply(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        raise RuntimeError(
            "a score_mod or mask_mod sees all scores at once, so it cannot use `if`, `and`, `or` "
            "or `not` on their values: use torch.where, &, | and ~"
        )

    def __hash__(self) -> int:
        return id(self)

    @property
    def device(self) -> torch.device:
        assert self.builder.operands is not None
        return self.builder.operands.device

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Value(Traced):
    """One number for each score."""

    shape = torch.Size()

    def __init__(self, builder: Builder, at: int) -> None:
        self.builder, self.at, self.dtype = builder, at, builder.instructions[at].dtype

    def emit(self, op: Op, dtype: torch.dtype, *others: "Value") -> "Value":
        operands = [each.at for each in (self, *others)]
        return Value(self.builder, self.builder.add(Instruction(op, dtype, *operands)))

    def cast(self, dtype: torch.dtype) -> "Value":
        if dtype not in DTYPES:
            raise InexpressibleError(f"a cast to {dtype}")
        return self if dtype == self.dtype else self.emit(Op.CAST, dtype)


class Array(Traced):
    """Several numbers for each score, such as a row of a captured tensor. It is never stored."""

    def __init__(self, builder: Builder, length: int, item: Callable[[Any], Traced]) -> None:
        self.builder, self.length, self.item = builder, length, item
        first = item(0)
        self.dtype, self.shape = first.dtype, torch.Size([length, *first.shape])

    # With `__len__` too, torch would take an array that indexes a tensor for a tuple of indices.
    def __getitem__(self, index: Any) -> Traced:
        return apply("getitem", self, index)

    def __iter__(self) -> Iterator[Traced]:
        if not 0 < self.length <= _LONGEST_ARRAY:
            raise InexpressibleError(f"a sum or a loop over {self.length} elements")
        return (self.item(index) for index in range(self.length))


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """The result of torch's operation of this name."""
    builder = _builder_of([*args, *kwargs.values()])
    if builder.learns and not torch.is_grad_enabled():  # Its derivative would not be ours.
        raise InexpressibleError("an autograd.Function or a no_grad block")
    if name.startswith("__"):
        name = name.strip("_")
        if name[0] == "r" and name[1:] in _REFLECTED:
            name, args = name[1:], args[::-1]
        name = _OPERATORS.get(name, name)
    if (kwargs.pop("inplace", False) or name.endswith("_")) and isinstance(args[0], Value):
        target = args[0]
        result = apply(name.rstrip("_"), *args, **kwargs)
        target.at = as_value(builder, result, target.dtype).at
        return target
    if name in ON_ARRAYS:
        return ON_ARRAYS[name](builder, *args, **kwargs)
    if name not in ELEMENTWISE:
        raise InexpressibleError(name)
    if "input" in kwargs and not args and name != "where":
        args = (kwargs.pop("input"), *args)
    return _broadcast(builder, ELEMENTWISE[name], [*args, *kwargs.values()], list(kwargs))


def _broadcast(
    builder: Builder, operation: Callable[..., Any], given: list[Any], keywords: list[str]
) -> Any:
    """`operation` on values, or else on each element of arrays. The last of `given` are named."""
    given = [_frozen(builder, each) for each in given]
    arrays = [each for each in given if isinstance(each, Array)]
    if not arrays:
        count = len(given) - len(keywords)
        result = operation(*given[:count], **dict(zip(keywords, given[count:], strict=True)))
        return _frozen(builder, result)
    rank = max(each.ndim for each in arrays)
    lengths = [each.length for each in arrays if each.ndim == rank and each.length != 1]
    if any(length != lengths[0] for length in lengths):
        raise InexpressibleError("shapes that do not broadcast")

    def pick(each: Any, index: Any) -> Any:
        if not (isinstance(each, Array) and each.ndim == rank):
            return each
        return each.item(0 if lengths and each.length == 1 else index)

    def item(index: Any) -> Traced:
        return _broadcast(builder, operation, [pick(each, index) for each in given], keywords)

    return Array(builder, lengths[0] if lengths else 1, item)


def _frozen(builder: Builder, given: Any) -> Any:
    """A stand-in that no operation in place will change."""
    if isinstance(given, Value):
        return Value(builder, given.at)
    return captured(builder, given) if isinstance(given, Tensor) else given


def captured(builder: Builder, tensor: Tensor) -> Traced:
    assert builder.operands is not None
    number = builder.operands.number_of(tensor, builder.learns)
    whole = Value(builder, builder.add(Instruction(Op.CAPTURE, tensor.dtype, number)))

    def at(place: Value, dim: int) -> Traced:
        if dim == tensor.dim():
            return place.emit(Op.LOAD, tensor.dtype)

        def item(index: Any) -> Traced:
            index = as_value(builder, index, torch.int64)
            return at(place.emit(Op.INDEX, tensor.dtype, index), dim + 1)

        return Array(builder, tensor.shape[dim], item)

    return at(whole, 0)


def as_value(builder: Builder, given: Any, dtype: torch.dtype) -> Value:
    if isinstance(given, Tensor):
        given = captured(builder, given)
    if isinstance(given, Value):
        return given.cast(dtype)
    if isinstance(given, (torch.SymInt, torch.SymBool)) and builder.operands is not None:
        integers = builder.operands.integers
        integers.append(given if isinstance(given, torch.SymInt) else torch.sym_ite(given, 1, 0))
        symbol = Instruction(Op.INTEGER, torch.int64, len(integers) - 1)
        return Value(builder, builder.add(symbol)).cast(dtype)
    number = float(given) if _dtype_of_number(given).is_floating_point else int(given)
    if not dtype.is_floating_point and not -(2**63) <= number < 2**63:
        raise InexpressibleError(f"the number {number} as {dtype}")
    return Value(builder, builder.add(constant(number, arithmetic_dtype(dtype)))).cast(dtype)


def common_dtype(*operands: Any) -> torch.dtype:
    """As torch promotes: a Python number counts only by its kind."""
    tensors = [each.dtype for each in operands if isinstance(each, Traced)]
    numbers = [_dtype_of_number(each) for each in operands if not isinstance(each, Traced)]
    dtype = reduce(torch.promote_types, tensors or numbers)
    for number in numbers:
        dtype = number if _kind(number) > _kind(dtype) else dtype
    return dtype


def primitive(op: Op, *operands: Any) -> Value:
    """One arithmetic instruction, with the casts that make it compute as torch would."""
    builder, dtype, allowed = _builder_of(operands), common_dtype(*operands), ARITHMETIC[op].dtypes
    if torch.int64 not in allowed and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    wide = arithmetic_dtype(dtype)
    wide = torch.int64 if wide == torch.bool and wide not in allowed else wide
    if wide not in allowed:
        raise InexpressibleError(f"{op.name.lower()} of {dtype}")
    is_comparison = op in COMPARISONS
    rounds_numbers = is_comparison and dtype.is_floating_point
    first, *others = [
        as_value(builder, each, dtype if rounds_numbers or isinstance(each, Traced) else wide)
        for each in operands
    ]
    others = [each.cast(wide) for each in others]
    if is_comparison:
        return first.cast(wide).emit(op, torch.bool, *others)
    return first.cast(wide).emit(op, wide, *others).cast(dtype)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _dtype_of_number(number: Any) -> torch.dtype:
    if isinstance(number, (bool, torch.SymBool)):
        return torch.bool
    if isinstance(number, (int, torch.SymInt, Integral)):
        return torch.int64
    if isinstance(number, (float, torch.SymFloat, Real)):
        return torch.get_default_dtype()
    what = "several numbers" if isinstance(number, Array) else f"a {type(number).__name__}"
    raise InexpressibleError(f"{what} in the place of a number")


def _builder_of(arguments: Sequence[Any]) -> Builder:
    flat = [x for each in arguments for x in (each if isinstance(each, (tuple, list)) else [each])]
    for each in flat:
        if isinstance(each, Traced):
            return each.builder
    raise InexpressibleError("a traced value inside a slice or a nested list")


# From the names of Python's operators to torch's.
_REFLECTED = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_OPERATORS = {
    **_REFLECTED,
    **{f"i{name}": f"{spelled}_" for name, spelled in _REFLECTED.items()},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")},
    "pos": "positive",
    "invert": "bitwise_not",
}


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: apply(name, *operands)


for _name in (*_OPERATORS, *[f"r{name}" for name in _REFLECTED]):
    _owner = Value if _name[1:] in _REFLECTED and _name[0] == "i" else Traced
    setattr(_owner, f"__{_name}__", _operator(f"__{_name}__"))
