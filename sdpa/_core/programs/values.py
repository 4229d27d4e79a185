"""Stand-ins for tensors, which emit instructions while a function is traced."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy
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
from sdpa._core.programs.type_tests import answer_questions, check_answered, check_asker

# By torch's name. The modules that define the operations fill them in.
ELEMENTWISE: dict[str, Callable[..., Any]] = {}
ON_ARRAYS: dict[str, Callable[..., Any]] = {}  # They take the builder first.

_LONGEST_ARRAY = 512  # That is unrolled.
# Their results may share memory with their inputs.
_VIEWS = {"detach", "getitem", "unsqueeze", "squeeze", "view", "reshape", "unbind"}


class BranchError(RuntimeError):
    """A function asks for the truth of a value that differs from score to score."""


class Traced:
    """Takes a tensor's operators and methods, and torch's functions."""

    __slots__ = ("builder", "dtype")  # So `x.data = y` raises, and is not ignored.
    builder: Builder
    dtype: torch.dtype
    shape: torch.Size

    __array_ufunc__ = None  # A NumPy scalar on the left defers to our operators.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.where:
            return _where_method(*args, **kwargs or {})
        return apply(_name_of(function), *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if name in ("is_cpu", "is_cuda"):
            return name == f"is_{self.device.type}"
        if not callable(getattr(Tensor, name)):
            raise InexpressibleError(name)
        return partial(_where_method, self) if name == "where" else partial(apply, name, self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this when the true class does not match."""
        asker = inspect.currentframe().f_back  # type: ignore[union-attr]
        if asker is not None and asker.f_globals is not globals():
            check_asker(asker, self.builder)
        return type(self)

    def __bool__(self) -> bool:
        raise BranchError(
            "a score_mod or mask_mod sees all scores at once, so it cannot use `if`, `and`, `or`, "
            "`not`, `max` or `min` on their values: use torch.where, &, |, ~, torch.maximum and "
            "torch.minimum"
        )

    # With `__len__` too, torch would take a stand-in that indexes a tensor for a tuple of indices.
    def __getitem__(self, index: Any) -> Any:
        return apply("getitem", self, index)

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

    __slots__ = ("at", "is_viewed")
    shape = torch.Size()

    def __init__(self, builder: Builder, at: int) -> None:
        self.builder, self.at, self.dtype = builder, at, builder.instructions[at].dtype
        self.is_viewed = False  # If it is, a change in place would have to show elsewhere too.

    def emit(self, op: Op, dtype: torch.dtype, *others: "Value") -> "Value":
        instruction = Instruction(op, dtype, self.at, *[each.at for each in others])
        return Value(self.builder, self.builder.add(instruction))

    def cast(self, dtype: torch.dtype) -> "Value":
        if dtype is self.dtype:
            return self
        if dtype not in DTYPES:
            raise InexpressibleError(f"a cast to {dtype}")
        return self.emit(Op.CAST, dtype)


class Array(Traced):
    """Several numbers for each score, such as a row of a captured tensor. It is never stored."""

    __slots__ = ("_items", "_make", "length", "shape")

    def __init__(self, builder: Builder, length: int, item: Callable[[Any], Traced]) -> None:
        self.builder, self.length, self._make = builder, length, item
        self._items: dict[Any, Traced] = {}  # Or each use of an array would repeat all before it.
        first = self.element(0)
        self.dtype, self.shape = first.dtype, torch.Size([length, *first.shape])

    def element(self, index: Any) -> Traced:
        if type(index) is torch.SymInt:
            return self._make(index)
        known = (Value, index.at) if type(index) is Value else index
        if known not in self._items:
            self._items[known] = self._make(index)
        return frozen(self.builder, self._items[known])

    def __iter__(self) -> Iterator[Traced]:
        if not 0 < self.length <= _LONGEST_ARRAY:
            raise InexpressibleError(f"a sum or a loop over {self.length} elements")
        return (self.element(index) for index in range(self.length))


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """The result of torch's operation of this name."""
    builder = _builder_of([*args, *kwargs.values()])
    if builder.records_grad and not torch.is_grad_enabled():  # Its derivative would not be ours.
        check_answered(builder)
        raise InexpressibleError("a no_grad block")
    if builder.open_questions:
        answer_questions(builder)
    if name.startswith("__"):
        name = name.strip("_")
        if name[0] == "r" and name[1:] in _REFLECTED:
            name, args = name[1:], args[::-1]
        name = _OPERATORS.get(name, name)
    if "input" in kwargs and not args and name != "where":
        args = (kwargs.pop("input"),)
    if kwargs.pop("inplace", False) or name.endswith("_"):
        return _in_place(name.rstrip("_"), *args, **kwargs)
    if name not in ELEMENTWISE and name not in ON_ARRAYS:
        raise InexpressibleError(name)
    try:
        if name in ON_ARRAYS:
            result = ON_ARRAYS[name](builder, *args, **kwargs)
        else:
            result = broadcast(builder, ELEMENTWISE[name], [*args, *kwargs.values()], list(kwargs))
    except TypeError as error:
        raise InexpressibleError(f"{name} with these arguments") from error
    if name in _VIEWS and (name == "detach" or type(args[0]) is Value):
        for each in (args[0], result):
            if isinstance(each, Value):
                each.is_viewed = True
    return result


def _in_place(name: str, target: Any, *args: Any, **kwargs: Any) -> Value:
    if not isinstance(target, Value) or target.is_viewed:
        raise InexpressibleError(f"{name}_ on a view, or on more than one number")
    result = apply(name, target, *args, **kwargs)
    if not (isinstance(result, Value) and torch.can_cast(result.dtype, target.dtype)):
        raise InexpressibleError(f"{name}_ with a result that does not fit its target")
    target.at = result.cast(target.dtype).at
    return target


def _where_method(input: Any, condition: Any, other: Any) -> Any:
    """The one method whose function takes the tensor second."""
    return apply("where", condition, input, other)


def _name_of(function: Any) -> str:
    """Another library's function keeps its full name, which is in no table."""
    name, module = function.__name__.split(".")[0], getattr(function, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch":
        return f"{module}.{name}"
    if "_ops." in module and not module.endswith(".aten"):
        return str(function)
    return name.removeprefix("special_").removeprefix("linalg_")


def broadcast(
    builder: Builder, operation: Callable[..., Any], given: list[Any], keywords: Sequence[str] = ()
) -> Any:
    """`operation` on values, or else on each element of arrays. The last of `given` are named."""
    given = [frozen(builder, each) for each in given]
    arrays = [each for each in given if type(each) is Array]
    if not arrays:
        count = len(given) - len(keywords)
        result = operation(*given[:count], **dict(zip(keywords, given[count:], strict=True)))
        return frozen(builder, result)
    rank = max(each.ndim for each in arrays)
    lengths = [each.length for each in arrays if each.ndim == rank and each.length != 1]
    if any(length != lengths[0] for length in lengths):
        raise InexpressibleError("shapes that do not broadcast")
    dtype = common_dtype(*arrays)

    def pick(each: Any, index: Any) -> Any:
        if isinstance(each, Value) and _kind(each.dtype) == _kind(dtype):
            return each.cast(dtype)  # As torch promotes, a tensor with dimensions decides.
        if not (isinstance(each, Array) and each.ndim == rank):
            return each
        return each.element(0 if lengths and each.length == 1 else index)

    def item(index: Any) -> Traced:
        return broadcast(builder, operation, [pick(each, index) for each in given], keywords)

    return Array(builder, lengths[0] if lengths else 1, item)


def frozen(builder: Builder, given: Any) -> Any:
    """A stand-in that no operation in place will change, or a Python number, or else `given`."""
    if type(given) is Value:
        return Value(builder, given.at)
    if type(given) in (Array, int, float):
        return given
    if isinstance(given, Tensor):
        return captured(builder, given)
    return given.item() if isinstance(given, numpy.generic) else given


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
    given = frozen(builder, given)
    if type(given) is Value:
        return given.cast(dtype)
    if isinstance(given, (torch.SymInt, torch.SymBool)) and builder.operands is not None:
        integers = builder.operands.integers
        integers.append(given if isinstance(given, torch.SymInt) else torch.sym_ite(given, 1, 0))
        symbol = Instruction(Op.INTEGER, torch.int64, len(integers) - 1)
        return Value(builder, builder.add(symbol)).cast(dtype)
    if isinstance(given, torch.SymFloat):  # As a constant, it would fix the lengths it comes from.
        held = torch.scalar_tensor(given, dtype=torch.float64)  # type: ignore[arg-type]
        return as_value(builder, held, dtype)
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
    if isinstance(number, (int, torch.SymInt)):
        return torch.int64
    if isinstance(number, (float, torch.SymFloat)):
        return torch.get_default_dtype()
    what = "several numbers" if isinstance(number, Array) else f"a {type(number).__name__}"
    raise InexpressibleError(f"{what} in the place of a number")


def _builder_of(arguments: Sequence[Any]) -> Builder:
    for each in arguments:
        if isinstance(each, Traced):
            return each.builder
        for inner in each if isinstance(each, (tuple, list)) else ():
            if isinstance(inner, Traced):
                return inner.builder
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
    setattr(Traced, f"__{_name}__", _operator(f"__{_name}__"))
