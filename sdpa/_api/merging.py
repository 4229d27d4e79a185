"""Joins attention results over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sdpa._core.formula import softmax_and_lse
from sdpa._core.problem import accumulation_dtype


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`(out, lse)` over the union of the parts' keys, from each part's own. Differentiable.

    A row of a part whose LSE is -inf counts for nothing, whatever its output holds. Give sinks to
    one part only.
    """
    _check_parts(outs, lses)
    dtype = accumulation_dtype(torch.promote_types(outs[0].dtype, lses[0].dtype))
    weights, lse = softmax_and_lse(torch.stack([part.to(dtype) for part in lses]), 0)
    out = torch.zeros_like(outs[0], dtype=dtype)
    for part, part_lse, weight in zip(outs, lses, weights.unbind(), strict=True):
        out = out + torch.where(part_lse[..., None] == -math.inf, 0, part) * weight[..., None]
    return out.to(outs[0].dtype), lse


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise RuntimeError(
            f"outs and lses need the same length of at least 1, got {len(outs)} and {len(lses)}"
        )
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if not all(isinstance(part, Tensor) and part.is_floating_point() for part in (out, lse)):
            got = [getattr(part, "dtype", type(part).__name__) for part in (out, lse)]
            raise RuntimeError(f"outs[{index}] and lses[{index}] must be float tensors, got {got}")
        shape = outs[0].shape
        if out.shape != shape or lse.shape != shape[:-1]:
            raise RuntimeError(
                f"outs[{index}] and lses[{index}] must have shapes {tuple(shape)} and "
                f"{tuple(shape[:-1])}, got {tuple(out.shape)} and {tuple(lse.shape)}"
            )
