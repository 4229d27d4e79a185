"""The one description of attention that every entry point builds and every backend reads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

UNBOUNDED = -1

# (out, lse); the LSE is None unless the problem asks for it.
Result = tuple[Tensor, Tensor | None]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(slots=True, eq=False)
class Problem:
    """The operators' ARGUMENTS in their order (see docs/ops.md), then `return_lse`.

    An entry point may be looser than the operators, because `_dispatch.attend` normalises a problem
    in place before a backend sees it:

    - Without sequence tensors, the inputs and the mask may have any rank, and broadcast.
    - `scale=None` is `dim ** -0.5`, and `seed=None` draws one if dropout needs it.
    - `alibi_slopes` may be `(heads,)`; it and `sinks` may have any floating dtype.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None = None
    mask: Tensor | None = None
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED
    bottom_right: bool = False
    diagonal: int = 0
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None
    batch_offset: int = 0
    head_offset: int = 0
    row_offset: int = 0
    key_offset: int = 0
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_rows: int = 0
    max_keys: int = 0
    key_starts: Tensor | None = None
    key_ends: Tensor | None = None
    cache_index: Tensor | None = None
    block_table: Tensor | None = None
    num_splits: int = 0
    wide_results: bool = False
    deterministic: bool = False
    for_backward: bool = False  # Autograd sets it by itself.
    return_lse: bool = False

    def arguments(self) -> tuple[Any, ...]:
        """All of the operators' ARGUMENTS. `Problem(*arguments)` is the inverse."""
        return (
            self.query, self.key, self.value, self.scale, self.mask,
            self.window_left, self.window_right, self.bottom_right, self.diagonal,
            self.softcap, self.alibi_slopes, self.sinks, self.dropout_p, self.seed,
            self.batch_offset, self.head_offset, self.row_offset, self.key_offset,
            self.cu_seqlens_q, self.cu_seqlens_k, self.max_rows, self.max_keys,
            self.key_starts, self.key_ends, self.cache_index, self.block_table,
            self.num_splits, self.wide_results, self.deterministic, self.for_backward,
        )  # fmt: skip

    def has_sequences(self) -> bool:
        """Whether any sequence tensor is given. If not, each batch entry is one sequence."""
        return not (
            self.cu_seqlens_q is None
            and self.cu_seqlens_k is None
            and self.key_starts is None
            and self.key_ends is None
            and self.cache_index is None
            and self.block_table is None
        )

    def is_nested(self) -> bool:
        return self.query.is_nested or self.key.is_nested or self.value.is_nested

    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and (
            self.query.requires_grad
            or self.key.requires_grad
            or self.value.requires_grad
            or (self.mask is not None and self.mask.requires_grad)
            or (self.sinks is not None and self.sinks.requires_grad)
        )

    def result_dtype(self) -> torch.dtype:
        return accumulation_dtype(self.query.dtype) if self.wide_results else self.query.dtype
