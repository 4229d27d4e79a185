"""`create_block_mask`, which never holds more than a strip of the dense mask."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from sdpa._api.functions import lift_mask
from sdpa._compat.compiler import run_while_tracing
from sdpa._compat.lifting import opaque_to_dynamo, restored
from sdpa._core.checks import as_number
from sdpa._core.function_formula import on_every_score
from sdpa._core.functions import FULL, HIDDEN, LARGEST_BLOCK, PARTIAL
from sdpa._core.programs.builder import InexpressibleError, Operands
from sdpa._core.programs.tracing import trace_mask
from sdpa._ops.blocks import classify_blocks, classify_in_strips


def create_block_mask(
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """The same `BlockMask` as PyTorch's function gives.

    Args:
        mask_mod: `(batch, head, row, key) -> bool`, where true is visible.
        B, H: The batch size and the number of heads. With None, all share the first one's blocks.
        Q_LEN, KV_LEN: The numbers of rows and of keys.
        device: The default is the accelerator, if there is one.
        BLOCK_SIZE: One number, or the rows and keys of a block.
        separate_full_blocks: Lists wholly visible blocks apart, so that `mask_mod` skips them.

    The other arguments serve PyTorch's own kernels, and are ignored.
    """
    block = tuple(BLOCK_SIZE) if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE, BLOCK_SIZE)
    given = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    sizes = tuple([as_number(size) for size in given])
    if len(block) != 2 or not all(_is_count(side) and 1 <= side <= LARGEST_BLOCK for side in block):
        raise RuntimeError(f"BLOCK_SIZE must be from 1 to {LARGEST_BLOCK}, got {BLOCK_SIZE}")
    if not all(_is_count(size) for size in sizes):
        raise RuntimeError(f"B, H, Q_LEN and KV_LEN must be integers of at least 0, got {sizes}")
    like = torch.empty(0, device=_default_device() if device is None else device)
    function = lift_mask(mask_mod, like) if torch.compiler.is_dynamo_compiling() else mask_mod
    states = _classify(function, like, sizes, block)
    counts, indices = _listed(states == PARTIAL if separate_full_blocks else states != HIDDEN)
    full_counts, full_indices = _listed(states == FULL) if separate_full_blocks else (None, None)
    return BlockMask.from_kv_blocks(
        counts, indices, full_counts, full_indices, block, mask_mod, sizes[2:]
    )


def _is_count(number: Any) -> bool:
    return isinstance(number, (int, torch.SymInt, Integral)) and not number < 0


@run_while_tracing
def _default_device() -> str:
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


@opaque_to_dynamo
def _classify(
    function: Any, like: Tensor, sizes: tuple[int, ...], block: tuple[int, int]
) -> Tensor:
    mask_mod, operands = restored(function), Operands(like.device)
    try:
        program = trace_mask(mask_mod, operands)
    except InexpressibleError:
        return classify_in_strips(
            lambda at: (on_every_score(mask_mod, at), None), like, sizes, block
        )
    return classify_blocks(like, program, operands.integers, operands.captures, *sizes, *block)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are true, and all columns with those first."""
    columns = blocks.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), columns.int()
