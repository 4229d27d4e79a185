"""Indexing, and the few changes of shape that a function of one score has use for."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from sdpa._core.programs.builder import Builder, InexpressibleError
from sdpa._core.programs.operations import where
from sdpa._core.programs.values import ON_ARRAYS, Array, Traced, Value, common_dtype, frozen

ALL = slice(None)


def getitem(builder: Builder, array: Any, index: Any) -> Traced:
    array = frozen(builder, array)
    indices = [frozen(builder, each) for each in (index if type(index) is tuple else [index])]
    for at, each in enumerate(indices):
        if each is Ellipsis:
            others = sum(other is not None for other in indices) - 1
            indices[at : at + 1] = [ALL] * (array.ndim - others)
            break
    # Beside a slice or one of its kind, an array follows other rules.
    kinds = [type(each) for each in indices if each is None or type(each) in (Array, slice)]
    if Array in kinds and len(kinds) > 1:
        raise InexpressibleError("an index of several numbers beside a slice or another such index")
    return _select(array, indices)


def _select(array: Any, indices: Sequence[Any]) -> Traced:
    if not indices:
        return array
    index, *rest = indices
    if index is None:
        return _listed(array.builder, 1, lambda at: _select(array, rest))
    if not isinstance(array, Array):
        raise InexpressibleError("more indices than dimensions")
    if isinstance(index, slice):
        return _sliced(array, index, rest)
    is_traced = isinstance(index, Traced) and index.dtype in (torch.int64, torch.int32)
    if not (is_traced or type(index) in (int, torch.SymInt)):
        what = index.dtype if isinstance(index, Traced) else type(index).__name__
        raise InexpressibleError(f"an index of {what}")
    if isinstance(index, Array):
        return Array(
            array.builder, index.length, lambda at: _select(array, [index.element(at), *rest])
        )
    return _select(array.element(index), rest)


def _sliced(array: Array, part: slice, rest: Sequence[Any]) -> Array:
    if any(isinstance(each, Traced) for each in (part.start, part.stop, part.step)):
        raise InexpressibleError("a slice with traced bounds")
    if part == ALL:
        return Array(array.builder, array.length, lambda at: _select(array.element(at), rest))
    places = range(array.length)[part]
    length = len(places)

    def place(at: Any) -> Any:
        """An index outside the slice must also be outside the array."""
        if type(at) in (int, torch.SymInt):
            return places[at] if -length <= at < length else array.length
        inside = places.start + where(at < 0, at + length, at) * places.step
        return where((at >= -length) & (at < length), inside, array.length)

    return Array(array.builder, length, lambda at: _select(array.element(place(at)), rest))


def _listed(builder: Builder, length: int, item: Callable[[int], Traced]) -> Array:
    """An array that only a Python integer can index."""

    def checked(at: Any) -> Traced:
        if type(at) is not int or not -length <= at < length:
            raise InexpressibleError("a traced or out-of-range index into a new dimension")
        return item(at)

    return Array(builder, length, checked)


def along(builder: Builder, input: Any, dim: int, index: Any) -> Traced:
    """`input`, with `index` in one dimension. None adds a dimension there."""
    dims = input.ndim + (index is None)
    if not -dims <= dim < dims:
        raise InexpressibleError(f"dimension {dim} of {input.ndim}")
    return getitem(builder, input, (*[ALL] * (dim % dims), index))


def _index(builder: Builder, array: Any, indices: Sequence[Any]) -> Traced:
    """ATen's form, which compiled code has."""
    return getitem(builder, array, tuple([ALL if each is None else each for each in indices]))


def _embedding(builder: Builder, input: Any, weight: Any, **options: Any) -> Traced:
    options.pop("norm_type", None)  # It only serves max_norm.
    if any(option is not None and option is not False for option in options.values()):
        raise InexpressibleError("embedding with options")
    return getitem(builder, weight, input)


def _stack(builder: Builder, tensors: Sequence[Any], dim: int = 0) -> Array:
    items = [frozen(builder, each) for each in tensors]
    if dim not in (0, -1) or not all(isinstance(each, Value) for each in items):
        raise InexpressibleError("stack of more than single numbers")
    dtype = reduce(torch.promote_types, [each.dtype for each in items])
    return _listed(builder, len(items), lambda at: items[at].cast(dtype))


def _squeeze(builder: Builder, input: Any, dim: int | None = None) -> Traced:
    if dim is None or input.ndim == 0:
        return getitem(builder, input, tuple([0 if size == 1 else ALL for size in input.shape]))
    return along(builder, input, dim, 0) if input.shape[dim] == 1 else input


def _reshape(builder: Builder, input: Any, *shape: Any) -> Traced:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    if math.prod(input.shape) != 1 or any(size not in (1, -1) for size in sizes):
        raise InexpressibleError("a view of anything but one number as one number")
    return getitem(builder, _squeeze(builder, input), (None,) * len(sizes))


def _unbind(builder: Builder, input: Any, dim: int = 0) -> tuple[Traced, ...]:
    return tuple([along(builder, input, dim, at) for at in range(input.shape[dim])])


ON_ARRAYS.update(
    getitem=getitem,
    index=_index,
    embedding=_embedding,
    select=along,
    stack=_stack,
    unbind=_unbind,
    unsqueeze=lambda builder, input, dim: along(builder, input, dim, None),
    squeeze=_squeeze,
    **dict.fromkeys(["view", "reshape"], _reshape),
    dim=lambda builder, x: x.ndim,
    numel=lambda builder, x: math.prod(x.shape),
    size=lambda builder, x, dim=None: x.shape if dim is None else x.shape[dim],
    is_floating_point=lambda builder, x: x.dtype.is_floating_point,
    result_type=lambda builder, *operands: common_dtype(*[frozen(builder, x) for x in operands]),
)
