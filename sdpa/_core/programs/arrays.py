"""Indexing, and reductions over a few elements, which are unrolled."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from sdpa._core.programs.builder import Builder, InexpressibleError
from sdpa._core.programs.values import (
    ON_ARRAYS,
    Array,
    Traced,
    Value,
    apply,
    captured,
    common_dtype,
)


def _traced(builder: Builder, given: Any) -> Any:
    if isinstance(given, Value):
        return Value(builder, given.at)  # An array reads it later, perhaps after a change in place.
    return captured(builder, given) if isinstance(given, Tensor) else given


def _getitem(builder: Builder, array: Any, index: Any) -> Traced:
    array = _traced(builder, array)
    indices = [_traced(builder, each) for each in (index if type(index) is tuple else [index])]
    if sum(isinstance(each, Array) for each in indices) > (len(indices) == 1):
        raise InexpressibleError("an index of several numbers beside other indices")
    for at, each in enumerate(indices):
        if each is Ellipsis:
            indices[at : at + 1] = [slice(None)] * (array.ndim - len(indices) + 1)
            break
    return _select(array, indices)


def _select(array: Any, indices: Sequence[Any]) -> Traced:
    if not indices:
        return array
    if not isinstance(array, Array):
        raise InexpressibleError("more indices than dimensions")
    index, *rest = indices
    if isinstance(index, slice):
        return _sliced(array, index, rest)
    is_traced = isinstance(index, Traced) and index.dtype in (torch.int64, torch.int32)
    if not (is_traced or type(index) in (int, torch.SymInt)):
        what = index.dtype if isinstance(index, Traced) else type(index).__name__
        raise InexpressibleError(f"an index of {what}")
    if isinstance(index, Array):
        return Array(array.builder, index.length, lambda at: _select(array, [index.item(at)]))
    return _select(array.item(index), rest)


def _sliced(array: Array, part: slice, rest: Sequence[Any]) -> Array:
    if part == slice(None):
        return Array(array.builder, array.length, lambda at: _select(array.item(at), rest))
    places = range(array.length)[part]
    return _listed(array.builder, len(places), lambda at: _select(array.item(places[at]), rest))


def _listed(builder: Builder, length: int, item: Callable[[int], Traced]) -> Array:
    """An array that only a Python integer can index."""

    def checked(at: Any) -> Traced:
        if type(at) is not int or not -length <= at < length:
            raise InexpressibleError("a traced or out-of-range index into a slice or a stack")
        return item(at)

    return Array(builder, length, checked)


def _embedding(builder: Builder, input: Any, weight: Any, **options: Any) -> Traced:
    options.pop("norm_type", None)  # It only serves max_norm.
    if any(option is not None and option is not False for option in options.values()):
        raise InexpressibleError("embedding with options")
    return _getitem(builder, weight, input)


def _stack(builder: Builder, tensors: Sequence[Any], dim: int = 0) -> Array:
    items = [_traced(builder, each) for each in tensors]
    if dim not in (0, -1) or not all(isinstance(each, Value) for each in items):
        raise InexpressibleError("stack of more than single numbers")
    dtype = reduce(torch.promote_types, [each.dtype for each in items])
    return _listed(builder, len(items), lambda at: items[at].cast(dtype))


def _elements(builder: Builder, given: Any, dim: int | None) -> list[Any]:
    """All of them, or those along the only dimension."""
    array = _traced(builder, given)
    if dim is not None and (array.ndim > 1 or dim not in (0, -1)):
        raise InexpressibleError("a reduction along one of several dimensions")
    if not isinstance(array, Array):
        return [array]
    return [element for item in array for element in _elements(builder, item, None)]


def _fold(combine: Callable[[Any, Any], Any], cast: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda builder, input, dim=None: reduce(
        combine, map(cast, _elements(builder, input, dim))
    )


def _sum(builder: Builder, input: Any, dim: int | None = None) -> Any:
    terms = _elements(builder, input, dim)
    if not terms[0].dtype.is_floating_point:
        return reduce(operator.add, [term.long() for term in terms])
    wide = torch.promote_types(terms[0].dtype, torch.float32)
    return reduce(operator.add, [term.cast(wide) for term in terms]).cast(terms[0].dtype)


def _dot(builder: Builder, input: Any, other: Any) -> Any:
    if input.ndim != 1 or input.shape != other.shape:
        raise InexpressibleError("a product of anything but two vectors of one length")
    return _sum(builder, apply("mul", input, other))


def _norm(builder: Builder, input: Any, p: Any = None, dim: Any = None, **options: Any) -> Any:
    p = options.pop("ord", p)
    if p not in (None, "fro", 2) or input.ndim > 1 or any(options.values()):
        raise InexpressibleError("a norm other than a vector's Euclidean one")
    square = _sum(builder, apply("square", input), dim)
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())  # No NaN slope.


def _extreme(name: str, builder: Builder, input: Any, other: Any = None) -> Any:
    """`torch.max` and `torch.min`, which are also elementwise."""
    if isinstance(other, (Traced, Tensor)):
        return apply(f"{name}imum", input, other)
    if other is not None:
        raise InexpressibleError(f"{name} with indices")
    return ON_ARRAYS[f"a{name}"](builder, input)


def _mean(builder: Builder, input: Any, dim: int | None = None) -> Any:
    return _sum(builder, input, dim) / math.prod(input.shape)


ON_ARRAYS.update(
    getitem=_getitem,
    index=lambda builder, array, indices: _getitem(builder, array, tuple(indices)),
    embedding=_embedding,
    stack=_stack,
    unbind=lambda builder, input, dim=0: tuple(_elements(builder, input, dim)),
    sum=_sum,
    mean=_mean,
    any=_fold(operator.or_, lambda x: x.bool()),
    all=_fold(operator.and_, lambda x: x.bool()),
    amax=_fold(torch.maximum, lambda x: x),
    amin=_fold(torch.minimum, lambda x: x),
    max=partial(_extreme, "max"),
    min=partial(_extreme, "min"),
    **dict.fromkeys(["dot", "inner", "matmul", "vecdot"], _dot),
    **dict.fromkeys(["norm", "vector_norm"], _norm),
    dim=lambda builder, x: x.ndim,
    size=lambda builder, x, dim=None: x.shape if dim is None else x.shape[dim],
    is_floating_point=lambda builder, x: x.dtype.is_floating_point,
    result_type=lambda builder, *operands: common_dtype(*[_traced(builder, x) for x in operands]),
)
