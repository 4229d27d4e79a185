"""Argument checks that are the same for every backend, eager or traced. None reads tensor data."""

import math
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.nested import ragged_dim
from sdpa._core.options import OPTIONS, SCALES, SEQUENCE_TABLES, UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._core.symbolic import surely
from sdpa._core.transforms import refuse_derivatives_of_bytes

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The dtypes of keys and values that come with scales, and the largest number in each.
LARGEST_BYTE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_NUMBERS = (float, int, torch.SymFloat, torch.SymInt, Real)
_BOUNDED_FLOATS = [(o.name, *o.bounds) for o in OPTIONS if o.type == "float" and o.bounds]
_TABLES = [(o.name, len(o.axes), o.axes[0] == "offsets") for o in SEQUENCE_TABLES]

Shape = tuple[int, ...]


def as_number(option: Any) -> Any:
    """PyTorch takes a 0-dimensional tensor for a number."""
    is_scalar = isinstance(option, Tensor) and not (option.dim() or option.requires_grad)
    return option.item() if is_scalar else option


def check_tensors(query: object, key: object, value: object) -> None:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        got = f"{type(query).__name__}, {type(key).__name__} and {type(value).__name__}"
        raise RuntimeError(f"query, key and value must be tensors, got {got}")


def check_ungrouped_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Without `enable_gqa`, PyTorch's signature only lets head counts broadcast."""
    for tensor in (query, key, value):
        if tensor.is_nested and not (ragged_dim(tensor) == 2 and tensor.dim() == 4):
            return
    heads, key_heads, value_heads = _heads(query.shape), _heads(key.shape), _heads(value.shape)
    if heads == key_heads and heads == value_heads:
        return
    if _broadcast([(heads,), (key_heads,), (value_heads,)]) is None:
        raise RuntimeError(
            "without enable_gqa=True, query, key and value must have equal head counts or 1 head, "
            f"got {heads}, {key_heads} and {value_heads}"
        )


def check_inputs(problem: Problem) -> Shape | None:
    """Checks query, key and value.

    Returns their common `(..., heads)` shape, or None if they already have the operators' layout.
    """
    query, key, value = problem.query, problem.key, problem.value
    dtype, device = query.dtype, query.device
    if problem.has_scales() or key.dtype in LARGEST_BYTE:
        _check_bytes(problem)
    elif key.dtype != dtype or value.dtype != dtype or dtype not in DTYPES:
        raise RuntimeError(
            "query, key and value must share a dtype among float32, bfloat16, float16 and float64, "
            f"got {dtype}, {key.dtype} and {value.dtype}"
        )
    if key.device != device or value.device != device:
        raise RuntimeError(
            "query, key and value must be on one device, "
            f"got {device}, {key.device} and {value.device}"
        )

    q, k, v = query.shape, key.shape, value.shape
    all_4d = len(q) == 4 and len(k) == 4 and len(v) == 4
    if not all_4d and min(len(q), len(k), len(v)) < 2:
        raise _shape_error(problem, "query, key and value need at least 2 dimensions")
    if q[-1] != k[-1]:
        raise _shape_error(problem, "query and key must have the same last dimension")
    if surely(k[-2] != v[-2]):
        raise _shape_error(problem, "key and value must have the same length")
    if all_4d and q[0] == k[0] and q[0] == v[0] and q[1] == k[1] and q[1] == v[1]:
        return None

    heads, key_heads, value_heads = _heads(q), _heads(k), _heads(v)
    if heads == 1 and not problem.has_sequences():
        heads = key_heads if key_heads != 1 else value_heads
    if not (_divides(key_heads, heads) and _divides(value_heads, heads)):
        raise _shape_error(problem, "the head counts of key and value must divide the query's")
    if problem.has_sequences():
        if not all_4d or k[0] != v[0]:
            raise _shape_error(problem, "sequences need 4-D inputs, key and value of one batch")
        return None
    if all_4d and q[0] == k[0] and q[0] == v[0] and q[1] == heads:
        return None

    batch = _broadcast([tuple(q[:-3]), tuple(k[:-3]), tuple(v[:-3])])
    if batch is None:
        raise _shape_error(problem, "the batch dimensions of query, key and value must broadcast")
    return (*batch, heads) if max(len(q), len(k), len(v)) > 2 else ()


def _check_bytes(problem: Problem) -> None:
    query, key, value = problem.query, problem.key, problem.value
    if key.dtype not in LARGEST_BYTE or value.dtype != key.dtype or query.dtype not in DTYPES:
        raise RuntimeError(
            "query, key and value must share a dtype among float32, bfloat16, float16 and float64, "
            "unless key and value are both int8 or both float8_e4m3fn and come with scales, "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    for name, tensor in zip(SCALES, (key, value), strict=True):
        check_scales(name, getattr(problem, name), tensor.dtype, tuple(tensor.shape[:-1]), query)
    refuse_derivatives_of_bytes(problem)


def check_scales(
    name: str, scales: Tensor | None, dtype: torch.dtype, shape: Shape, query: Tensor
) -> None:
    """For keys or values of `dtype`, whose shape less its last dimension is `shape`."""
    if dtype not in LARGEST_BYTE:
        raise RuntimeError(f"scales need int8 or float8_e4m3fn keys and values, got {dtype}")
    if scales is None:
        raise RuntimeError(f"{name} must be given with {dtype} keys and values, got None")
    _check_device(name, scales, query)
    if scales.dtype != torch.float32 or not _broadcasts_to(scales.shape, shape):
        raise RuntimeError(
            f"{name} must be float32 and broadcast to shape {shape}, "
            f"got {scales.dtype} of shape {tuple(scales.shape)}"
        )


def check_options(problem: Problem, lead: Shape | None) -> None:
    """Checks all but query, key and value. `lead` is what `check_inputs` returned."""
    scale = problem.scale
    if scale is not None and not isinstance(scale, _NUMBERS):
        raise RuntimeError(f"scale must be a number or None, got {type(scale).__name__}")
    if type(scale) is int and abs(scale) > sys.float_info.max:
        raise RuntimeError(f"scale must fit a float, got an integer of {scale.bit_length()} bits")
    for name, least, most in _BOUNDED_FLOATS:
        number = getattr(problem, name)
        is_number = isinstance(number, _NUMBERS)
        if not (is_number and least <= number <= most and number < math.inf):
            rule = f"number from {least} to {most}"
            rule = rule if most < math.inf else f"finite number of at least {least}"
            raise RuntimeError(f"{name} must be a {rule}, got {number!r}")
    if problem.window_left < UNBOUNDED or problem.window_right < UNBOUNDED:
        sides = (problem.window_left, problem.window_right)
        raise RuntimeError(f"window sides must be at least 0, or -1 for unbounded, got {sides}")
    if problem.has_sequences():
        _check_sequences(problem)
    if problem.mask is None and problem.alibi_slopes is None and problem.sinks is None:
        return

    if lead is None:
        lead = tuple(problem.query.shape[:2])
    if problem.mask is not None:
        _check_mask(problem, problem.mask, lead)
    heads = lead[-1] if lead else 1
    if problem.sinks is not None:
        _check_per_head("sinks", problem.sinks, problem, [(heads,)])
    if problem.alibi_slopes is not None:
        batch = math.prod(lead[:-1]) if problem.cu_seqlens_q is None else count_sequences(problem)
        shapes: list[Shape] = [(heads,), (batch, heads), (1, heads)]
        _check_per_head("alibi_slopes", problem.alibi_slopes, problem, shapes)


def count_sequences(problem: Problem) -> int:
    starts = problem.cu_seqlens_q
    return problem.query.shape[0] if starts is None else starts.shape[0] - 1


def _check_mask(problem: Problem, mask: Tensor, lead: Shape) -> None:
    query = problem.query
    _check_device("mask", mask, query)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            f"mask must be bool, float32 or of the query's dtype ({query.dtype}), got {mask.dtype}"
        )
    shape, scores = mask.shape, (*lead, query.shape[-2], problem.key.shape[-2])
    if not _broadcasts_to(shape, scores):
        raise RuntimeError(f"mask must broadcast to the scores' shape {scores}, got {tuple(shape)}")


def _broadcasts_to(shape: Sequence[int], whole: Shape) -> bool:
    fits = len(shape) <= len(whole)
    for size, wanted in zip(shape[::-1], whole[::-1], strict=False):
        fits = fits and not (surely(size != wanted) and surely(size != 1))
    return fits


def _check_per_head(name: str, tensor: Tensor, problem: Problem, shapes: list[Shape]) -> None:
    _check_device(name, tensor, problem.query)
    if not tensor.is_floating_point():
        raise RuntimeError(f"{name} must have a floating dtype, got {tensor.dtype}")
    if not any(tensor.dim() == len(shape) and tuple(tensor.shape) == shape for shape in shapes):
        allowed = " or ".join(str(shape) for shape in shapes[:2])
        raise RuntimeError(f"{name} must have shape {allowed}, got {tuple(tensor.shape)}")


def _check_sequences(problem: Problem) -> None:
    if problem.mask is not None:
        raise RuntimeError("mask must be None with sequence offsets, lengths or a block table")
    if problem.cu_seqlens_q is not None:
        _check_device("cu_seqlens_q", problem.cu_seqlens_q, problem.query)
        if problem.cu_seqlens_q.dim() != 1 or problem.cu_seqlens_q.shape[0] == 0:
            got = tuple(problem.cu_seqlens_q.shape)
            raise RuntimeError(f"cu_seqlens_q must have shape (sequences + 1,), got {got}")
    sequences = count_sequences(problem)
    for name, dims, holds_offsets in _TABLES:
        tensor, length = getattr(problem, name), sequences + 1 if holds_offsets else sequences
        if tensor is None:
            continue
        _check_device(name, tensor, problem.query)
        if tensor.dtype != torch.int32 or tensor.dim() != dims or tensor.shape[0] != length:
            raise RuntimeError(
                f"{name} must be a {dims}-D int32 tensor of length {length}, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
            )

    if problem.cu_seqlens_q is not None and problem.query.shape[0] != 1:
        raise _shape_error(problem, "with cu_seqlens_q, query must have batch 1")
    if problem.cache_index is not None:
        if problem.cu_seqlens_k is not None or problem.block_table is not None:
            raise RuntimeError("cache_index must be None with cu_seqlens_k or block_table")
    elif problem.block_table is None:
        batch = sequences if problem.cu_seqlens_k is None else 1
        if problem.key.shape[0] != batch:
            raise _shape_error(problem, f"key and value must have batch {batch}")


def _check_device(name: str, tensor: object, query: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise RuntimeError(f"{name} must be a tensor or None, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise RuntimeError(f"{name} must be dense, got layout {tensor.layout}")
    if tensor.device != query.device:
        raise RuntimeError(f"{name} must be on the query's {query.device}, got {tensor.device}")


def _shape_error(problem: Problem, rule: str) -> RuntimeError:
    q, k, v = tuple(problem.query.shape), tuple(problem.key.shape), tuple(problem.value.shape)
    return RuntimeError(f"{rule}, got query {q}, key {k} and value {v}")


def _heads(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _divides(part: int, whole: int) -> bool:
    return part == whole or (part != 0 and whole % part == 0)


def _broadcast(shapes: list[Shape]) -> Shape | None:
    """`torch.broadcast_shapes`, without its import of sympy, and None for a mismatch."""
    common = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if common[dim] == 1:
                common[dim] = shape[dim]
            elif shape[dim] != common[dim] and shape[dim] != 1:
                return None
    return tuple(common)
