"""A call's `score_mod` and `block_mask`, traced and checked, as the flex operators take them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._core.programs.format import Program
from sdpa._core.programs.reading import Role, read_program

# What a block of scores is, in `block_states` and in the result of `classify_blocks`.
HIDDEN, PARTIAL, FULL = range(3)
LARGEST_BLOCK = 1 << 30
BLOCK_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class Blocks(NamedTuple):
    """What we read of PyTorch's `BlockMask`, under its names."""

    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None
    BLOCK_SIZE: tuple[int, int]
    seq_lengths: tuple[int, int]
    mask_mod: Callable[..., Any]


class Functions(NamedTuple):
    """In the order of `options.FUNCTIONS`. docs/ops.md gives their meaning."""

    score_program: Sequence[int] = ()
    mask_program: Sequence[int] = ()
    integers: Sequence[int] = ()
    captures: Sequence[Tensor] = ()
    kv_num_blocks: Tensor | None = None
    kv_indices: Tensor | None = None
    full_kv_num_blocks: Tensor | None = None
    full_kv_indices: Tensor | None = None
    block_rows: int = 1
    block_keys: int = 1

    def read(self, words: Sequence[int], role: Role, score_dtype: torch.dtype) -> Program | None:
        """One of the call's programs, checked, or None if it has no words."""
        if not words:
            return None
        return read_program(words, role, score_dtype, self.integers, self.captures)

    def tensors(self) -> tuple[Tensor | None, ...]:
        return *[getattr(self, name) for name in BLOCK_LISTS], *self.captures

    def with_tensors(self, tensors: Sequence[Any]) -> "Functions":
        """The inverse of `tensors`."""
        lists: dict[str, Any] = dict(zip(BLOCK_LISTS, tensors, strict=False))
        return self._replace(captures=list(tensors[len(BLOCK_LISTS) :]), **lists)

    def block_states(self, rows: int, keys: int) -> Tensor:
        """uint8 `(batch or 1, heads or 1, row blocks, key blocks)`. It skips bad entries."""
        assert self.kv_num_blocks is not None
        bands = (rows + self.block_rows - 1) // self.block_rows
        columns = (keys + self.block_keys - 1) // self.block_keys
        shape = (*self.kv_num_blocks.shape[:2], bands, columns + 1)
        states = self.kv_num_blocks.new_full(shape, HIDDEN, dtype=torch.uint8)
        for state, counts, indices in (
            (PARTIAL, self.kv_num_blocks, self.kv_indices),
            (FULL, self.full_kv_num_blocks, self.full_kv_indices),
        ):
            if counts is not None and indices is not None:
                counts, indices = counts[:, :, :bands, None], indices[:, :, :bands].long()
                is_listed = torch.arange(indices.shape[3], device=indices.device) < counts
                counts_here = is_listed & (indices >= 0) & (indices < columns)
                states = states.scatter(3, torch.where(counts_here, indices, columns), state)
        return states[..., :columns]
