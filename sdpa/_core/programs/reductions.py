"""Reductions and searches over a few elements, which are unrolled."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from sdpa._core.programs.arrays import along
from sdpa._core.programs.builder import Builder, InexpressibleError
from sdpa._core.programs.format import arithmetic_dtype
from sdpa._core.programs.operations import where
from sdpa._core.programs.values import ON_ARRAYS, Array, Traced, apply, frozen

Fold = Callable[[list[Any]], Any]


def _reduction(
    fold: Fold,
    builder: Builder,
    input: Any,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Traced:
    array = frozen(builder, input)
    array = array if dtype is None else array.to(dtype)
    if isinstance(dim, (tuple, list)):
        dim = _one_or_all(dim, array.ndim)
    if array.ndim > 0 and keepdim:
        result = _reduction(fold, builder, array, dim)
        return result[(None,) * array.ndim] if dim is None else result.unsqueeze(dim)
    if dim is None or (array.ndim <= 1 and dim in (0, -1)):
        result = frozen(builder, fold(_elements(array)))
        return result if dtype is None else result.to(dtype)
    if not -array.ndim <= dim < array.ndim:
        raise InexpressibleError(f"dimension {dim} of {array.ndim}")
    dim %= array.ndim
    kept = int(dim == 0)

    def item(at: Any) -> Traced:
        return _reduction(fold, builder, along(builder, array, kept, at), max(dim - 1, 0))

    return Array(builder, array.shape[kept], item)


def _one_or_all(dims: Sequence[int], ndim: int) -> int | None:
    if len(dims) == 1:
        return dims[0]
    if not dims or sorted(dim + ndim * (dim < 0) for dim in dims) != list(range(ndim)):
        raise InexpressibleError(f"a reduction over dimensions {tuple(dims)} of {ndim}")
    return None


def _elements(array: Any) -> list[Any]:
    if not isinstance(array, Array):
        return [array]
    return [element for item in array for element in _elements(item)]


def _accumulated(combine: Callable[[Any, Any], Any], terms: list[Any]) -> Any:
    dtype = terms[0].dtype if terms[0].dtype.is_floating_point else torch.int64
    return reduce(combine, [term.cast(arithmetic_dtype(dtype)) for term in terms]).cast(dtype)


_sum = partial(_accumulated, operator.add)


def _extreme(choose: Callable[[Any, Any], Any], terms: list[Any]) -> Any:
    best = reduce(choose, terms)
    if len(terms) <= 2 or not best.dtype.is_floating_point:
        return best
    # A chain of pairs would not share the gradient evenly among three equal terms.
    ties = _sum([term == best for term in terms])
    total = _sum([where(term == best, term - term.detach(), 0) for term in terms])
    return where(best.isfinite(), best.detach() + total / ties, best)


def _length(terms: list[Any]) -> Any:
    square = _sum([term * term for term in terms])
    return where(square == 0, 0, where(square == 0, 1, square).sqrt())  # No NaN slope.


def _norm(builder: Builder, input: Any, p: Any = None, dim: Any = None, **options: Any) -> Any:
    p = options.pop("ord", p)
    if p not in (None, "fro", 1, 2) or input.ndim > 1 or options.pop("out", None) is not None:
        raise InexpressibleError("a norm other than a vector's of order 1 or 2")
    fold = (lambda terms: _sum([term.abs() for term in terms])) if p == 1 else _length
    return _reduction(fold, builder, input, dim, **options)


def _dot(builder: Builder, input: Any, other: Any) -> Any:
    if input.ndim != 1 or input.shape != other.shape:
        raise InexpressibleError("a product of anything but two vectors of one length")
    dtype = torch.promote_types(input.dtype, other.dtype)
    wide = arithmetic_dtype(dtype)
    return (frozen(builder, input).to(wide) * other).sum().to(dtype)


def _linear(builder: Builder, input: Any, weight: Any, bias: Any = None) -> Any:
    if input.ndim != 1 or weight.ndim != 2 or weight.shape[1] != input.shape[0]:
        raise InexpressibleError("linear of anything but a vector and a matrix that fits it")
    product = (frozen(builder, weight) * input).sum(1)
    return product if bias is None else product + bias


def _log_sum_exp(terms: list[Any]) -> Any:
    largest = reduce(torch.maximum, terms).detach()
    shift = where(largest.isinf(), 0, largest)
    return _sum([(term - shift).exp() for term in terms]).log() + shift


def _max_or_min(name: str, builder: Builder, input: Any, other: Any = None) -> Any:
    """`torch.max` and `torch.min`, which are also elementwise."""
    if isinstance(other, (Traced, Tensor)):
        return apply(f"{name}imum", input, other)
    if other is not None:
        raise InexpressibleError(f"{name} with indices")
    return ON_ARRAYS[f"a{name}"](builder, input)


def _compared_with_each(builder: Builder, compare: Any, input: Any, table: Any) -> list[Any]:
    if table.ndim != 1 or input.ndim != 0:
        raise InexpressibleError("a search for anything but one number in one vector")
    return [compare(input, entry) for entry in frozen(builder, table)]


def _bucketize(
    builder: Builder, input: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False
) -> Any:
    is_before = _compared_with_each(
        builder, operator.lt if right else operator.le, input, boundaries
    )
    return (len(is_before) - _sum(is_before)).cast(torch.int32 if out_int32 else torch.int64)


def _searchsorted(
    builder: Builder, sorted_sequence: Any, input: Any, *, side: str | None = None, **options: Any
) -> Any:
    options["right"] = options.get("right", False) or side == "right"
    return _bucketize(builder, input, sorted_sequence, **options)


def _isin(builder: Builder, elements: Any, test_elements: Any, *, invert: bool = False) -> Any:
    found = reduce(operator.or_, _compared_with_each(builder, operator.eq, elements, test_elements))
    return ~found if invert else found


_FOLDS: dict[str, Fold] = {
    "sum": _sum,
    "prod": partial(_accumulated, operator.mul),
    "mean": lambda terms: _sum(terms) / len(terms),
    "any": lambda terms: reduce(operator.or_, [term.bool() for term in terms]),
    "all": lambda terms: reduce(operator.and_, [term.bool() for term in terms]),
    "amax": partial(_extreme, torch.maximum),
    "logsumexp": _log_sum_exp,
    "amin": partial(_extreme, torch.minimum),
}

ON_ARRAYS.update(
    {name: partial(_reduction, fold) for name, fold in _FOLDS.items()},
    max=partial(_max_or_min, "max"),
    min=partial(_max_or_min, "min"),
    **dict.fromkeys(["dot", "inner", "matmul", "vecdot"], _dot),
    **dict.fromkeys(["norm", "vector_norm"], _norm),
    linear=_linear,
    bucketize=_bucketize,
    searchsorted=_searchsorted,
    isin=_isin,
)
