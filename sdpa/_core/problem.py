"""The one description of attention that every entry point builds and every backend reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sdpa._core.functions import Functions
from sdpa._core.options import DIFFERENTIABLE, NAMES, Arguments

# (out, lse); the LSE is None unless the problem asks for it.
Result = tuple[Tensor, Tensor | None]
Run = Callable[["Problem"], Result]

_read_arguments, _read_differentiable = attrgetter(*NAMES), attrgetter(*DIFFERENTIABLE)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def default_scale(query: Tensor) -> float:
    return 1 / math.sqrt(query.shape[-1] or 1)


@dataclass(slots=True, eq=False)
class Problem(Arguments):
    """The operators' arguments, whether the caller wants the LSE, and any functions of the scores.

    An entry point may be looser than the operators, because dispatch normalises a problem before a
    backend sees it:

    - Without sequence tensors, the inputs and the mask may have any rank, and broadcast.
    - `scale=None` is `dim ** -0.5`, and `seed=None` draws one if dropout needs it.
    - The scales of 8-bit keys and values may lack leading dimensions.
    - `alibi_slopes` may be `(heads,)`; it and `sinks` may have any floating dtype.
    """

    return_lse: bool = False
    score_mod: Callable[..., Any] | None = None
    block_mask: Any = None
    # Normalising traces those two into this. If it cannot, it says why and leaves out the programs.
    functions: Functions | None = None
    inexpressible: str | None = None
    # Its caller counts on a new shape costing nothing, as it does in flash-attn.
    is_from_flash_attn: bool = False

    def arguments(self) -> tuple[Any, ...]:
        """In the operators' order. `Problem(*arguments)` is the inverse."""
        if torch.compiler.is_dynamo_compiling():
            return tuple([getattr(self, name) for name in NAMES])
        return _read_arguments(self)

    def captures(self) -> Sequence[Tensor]:
        return () if self.functions is None else self.functions.captures

    def variables(self) -> tuple[Tensor | None, ...]:
        """All that may have a derivative: the differentiable arguments, and then the captures."""
        return *_read_differentiable(self), *self.captures()

    def with_variables(self, variables: Sequence[Any]) -> "Problem":
        problem = replace(self, **dict(zip(DIFFERENTIABLE, variables, strict=False)))
        if self.functions is not None:
            problem.functions = self.functions._replace(captures=variables[len(DIFFERENTIABLE) :])
        return problem

    def has_scales(self) -> bool:
        return self.key_scales is not None or self.value_scales is not None

    def with_keys(self, select: Callable[[Tensor], Tensor]) -> "Problem":
        """With `select` of the keys, the values and any scales. It indexes three dimensions."""
        key, value = select(self.key), select(self.value)
        if self.key_scales is None or self.value_scales is None:
            return replace(self, key=key, value=value)
        key_scales = select(self.key_scales.expand(self.key.shape[:3]))
        value_scales = select(self.value_scales.expand(self.value.shape[:3]))
        return replace(self, key=key, value=value, key_scales=key_scales, value_scales=value_scales)

    def is_indirect(self) -> bool:
        """Whether a table says where the keys lie. No kernel then has a derivative."""
        return self.block_table is not None or self.cache_index is not None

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
        if torch.is_grad_enabled():
            for name in DIFFERENTIABLE:
                tensor = getattr(self, name)
                if tensor is not None and tensor.requires_grad:
                    return True
            if self.functions is not None:
                return any(tensor.requires_grad for tensor in self.functions.captures)
        return False

    def result_dtype(self) -> torch.dtype:
        return accumulation_dtype(self.query.dtype) if self.wide_results else self.query.dtype
