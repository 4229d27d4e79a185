"""The memory order of results, as docs/ops.md defines it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdpa._core.symbolic import surely


def empty_in_order_of(model: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense 4-D tensor whose dimensions lie in memory as `model`'s do."""
    strides = strides_in_order_of(model.shape, model.stride(), shape)
    return model.new_empty_strided(shape, strides, dtype=dtype)


def strides_in_order_of(
    model_shape: Sequence[int], model_strides: Sequence[int], shape: Sequence[int]
) -> list[int]:
    strides, step = [0] * 4, 1
    for dim in reversed(_memory_order(model_shape, model_strides)):
        strides[dim] = step
        step = step * torch.sym_max(shape[dim], 1)
    return strides


def in_order_of(model: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, made dense in `model`'s memory order. Differentiable."""
    order = _memory_order(model.shape, model.stride())
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Dimensions from outermost to innermost."""
    places = [dim for dim in range(3) if not (surely(shape[dim] == 1) or surely(strides[dim] == 0))]
    order = [0, 1, 2, 3]
    # A bubble sort: it is stable, and unlike `sorted` it traces with symbolic strides.
    for _ in places[1:]:
        for outer, inner in zip(places[:-1], places[1:], strict=True):  # noqa: RUF007
            if strides[order[outer]] < strides[order[inner]]:
                order[outer], order[inner] = order[inner], order[outer]
    return order
