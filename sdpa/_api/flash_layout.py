"""From flash-attn's layouts and conventions to a `Problem`, and back."""

import math
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdpa._compat.dual_level import may_have_tangents
from sdpa._core.checks import LARGEST_BYTE, check_scales
from sdpa._core.host import may_read
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem, Result
from sdpa._core.symbolic import surely
from sdpa._core.transforms import has_tangent
from sdpa._dispatch.plan import attend

DENSE = ("batch", "length", "heads", "dim")
PACKED = ("total", "heads", "dim")
PAGED = ("pages", "page", "heads", "dim")
INTEGERS = (int, torch.SymInt, Integral)
_ARRAYS = (Tensor, np.ndarray)
_BOXES = (*_ARRAYS, np.generic)


def unboxed(option: Any) -> Any:
    """flash-attn takes a tensor or a NumPy value of one element for any number or flag."""
    if not (isinstance(option, _BOXES) and math.prod(option.shape) == 1):
        return option
    is_learned = isinstance(option, Tensor) and option.requires_grad and torch.is_grad_enabled()
    if is_learned or (may_have_tangents() and has_tangent([option])):
        warnings.warn(
            "A number that is given as a tensor gets no derivative. "
            "To learn softmax_scale, multiply q by it instead.",
            stacklevel=2,
        )
    return option.item()


def check_layout(layout: tuple[str | int, ...], **tensors: object) -> None:
    """Checks each tensor's rank, and the sizes that `layout` gives as numbers."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.dim() == len(layout):
            for axis, wanted in enumerate(layout):
                if not (isinstance(wanted, str) or wanted == tensor.shape[axis]):
                    break
            else:
                continue
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        shape = ", ".join(map(str, layout))
        raise RuntimeError(f"{name} must be a tensor of shape ({shape}), got {got}")


def check_indices(layout: tuple[str | int, ...], q: Tensor, **tables: Tensor | None) -> None:
    """Checks the tables that are given, under the caller's names for them."""
    for name, table in tables.items():
        if table is None:
            continue
        check_layout(layout, **{name: table})
        if table.dtype != torch.int32 or table.device != q.device:
            raise RuntimeError(
                f"{name} must be int32 on {q.device}, got {table.dtype} on {table.device}"
            )


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Rules out the lone query head that a `Problem` would broadcast."""
    if q.shape[2] == 1 and (k.shape[2] > 1 or v.shape[2] > 1):
        raise RuntimeError(
            f"the head counts of k and v must divide q's 1, got {k.shape[2]} and {v.shape[2]}"
        )


def dense_problem(q: Tensor, k: Tensor, v: Tensor) -> Problem:
    check_layout(DENSE, q=q)
    check_layout((q.shape[0], *DENSE[1:]), k=k, v=v)
    check_heads(q, k, v)
    return Problem(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))


def varlen_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    block_table: Tensor | None = None,
) -> Problem:
    check_layout(PACKED, q=q)
    check_layout(PACKED if block_table is None else PAGED, k=k, v=v)
    check_layout(("sequences + 1",), cu_seqlens_q=cu_seqlens_q)
    if block_table is None:
        k, v = k[None], v[None]
    return Problem(
        q[None].transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_rows=_bound("max_seqlen_q", max_seqlen_q, q),
        max_keys=_bound("max_seqlen_k", max_seqlen_k, q),
        block_table=block_table,
    )


def _bound(name: str, given: int | Tensor, q: Tensor) -> int:
    """A tensor is worth waiting for. With no bound, a GPU's grid gives each sequence all tokens."""
    if isinstance(given, Tensor) and not may_read(given, q):
        return 0
    longest: int = unboxed(given)
    if not isinstance(longest, INTEGERS) or surely(longest < 0):
        raise RuntimeError(f"{name} must be an integer of at least 0, got {longest!r}")
    return longest


def set_scoring(
    problem: Problem,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> None:
    """A negative window side is unbounded, a negative softcap is off, and `causal` sets `right`."""
    left, right = _window_sides(window_size)
    problem.window_left, problem.window_right = left, 0 if causal else right
    problem.bottom_right = problem.is_from_flash_attn = True
    problem.scale, softcap = unboxed(scale), unboxed(softcap)
    is_off = softcap is None or (isinstance(softcap, (int, float)) and softcap < 0)
    problem.softcap = 0.0 if is_off else softcap
    problem.alibi_slopes = alibi_slopes


def _window_sides(window_size: Any) -> tuple[int, int]:
    is_array = isinstance(window_size, _ARRAYS) and window_size.ndim > 0
    if (isinstance(window_size, (tuple, list)) or is_array) and len(window_size) == 2:
        left, right = unboxed(window_size[0]), unboxed(window_size[1])
        if _is_int64(left) and _is_int64(right):
            return max(left, UNBOUNDED), max(right, UNBOUNDED)
    raise RuntimeError(
        f"window_size must be two integers (left, right), -1 for unbounded, got {window_size!r}"
    )


def set_scales(problem: Problem, k_scales: Tensor | None, v_scales: Tensor | None) -> None:
    """They have the layout of flash-attn's keys and values, less the last dimension."""
    if k_scales is None and v_scales is None and problem.key.dtype not in LARGEST_BYTE:
        return
    is_packed = problem.cu_seqlens_k is not None and problem.block_table is None
    turned = []
    for name, scales, tensor in (("k", k_scales, problem.key), ("v", v_scales, problem.value)):
        batch, heads, length, _ = tensor.shape
        shape = (length, heads) if is_packed else (batch, length, heads)
        check_scales(f"{name}_scales", scales, tensor.dtype, shape, problem.query)
        assert scales is not None
        turned.append(scales.expand(batch, length, heads).transpose(1, 2))
    problem.key_scales, problem.value_scales = turned


def _is_int64(number: Any) -> bool:
    is_integer = isinstance(number, INTEGERS)
    return is_integer and not surely(number >= 2**63)


def run(problem: Problem) -> Result:
    """`attend`, with results in flash-attn's layouts."""
    packed = problem.cu_seqlens_q is not None
    out, lse = attend(problem)
    out = out.transpose(1, 2)
    if packed:
        return out.squeeze(0), None if lse is None else lse.squeeze(0)
    return out, lse
