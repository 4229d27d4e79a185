"""From a problem's `score_mod` and `block_mask` to its `Functions`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sdpa._core.function_formula import on_every_score
from sdpa._core.functions import BLOCK_LISTS, LARGEST_BLOCK, Blocks, Functions
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.programs.builder import InexpressibleError, Operands
from sdpa._core.programs.tracing import StandInError, Words, trace_mask, trace_score
from sdpa._core.symbolic import surely


def read_block_mask(block_mask: Any) -> Blocks:
    # By its attributes, because importing `BlockMask` imports much of the compiler.
    if not all(hasattr(block_mask, name) for name in Blocks._fields):
        raise RuntimeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    return Blocks(*[getattr(block_mask, name) for name in Blocks._fields])


def bind_functions(problem: Problem) -> None:
    """Traces the functions of a problem that has the operators' layout, in place."""
    functions, operands = Functions(), Operands(problem.query.device)
    if problem.block_mask is not None:
        problem.block_mask = read_block_mask(problem.block_mask)
        functions = _with_blocks(problem, problem.block_mask)
    score_program: Words = ()
    mask_program: Words = ()
    if problem.block_mask is not None:
        mask_mod = problem.block_mask.mask_mod
        with _left_to_formula(problem, "mask_mod", mask_mod):
            mask_program = trace_mask(mask_mod, operands)
    if problem.score_mod is not None:
        dtype = accumulation_dtype(problem.query.dtype)
        with _left_to_formula(problem, "score_mod", problem.score_mod, dtype):
            score_program = trace_score(problem.score_mod, dtype, operands)
            problem.score_mod = problem.score_mod if score_program else None
    if problem.score_mod is not None or problem.block_mask is not None:
        problem.functions = functions._replace(
            score_program=score_program,
            mask_program=mask_program,
            integers=operands.integers,
            captures=operands.captures,
        )


@contextmanager
def _left_to_formula(
    problem: Problem, name: str, function: Any, score_dtype: torch.dtype | None = None
) -> Iterator[None]:
    """Notes why a function has no program, if the block finds that it has none."""
    try:
        yield
        return
    except InexpressibleError as error:
        problem.inexpressible, has_raised = f"{error} in {name}", isinstance(error, StandInError)
    if has_raised:  # A mistake in the function should show before all scores are computed.
        index = problem.query.new_zeros(1, dtype=torch.int64)
        score = None if score_dtype is None else index.to(score_dtype).view(1, 1, 1, 1)
        on_every_score(function, [index] * 4, score)


def _with_blocks(problem: Problem, blocks: Blocks) -> Functions:
    (batch, heads, rows, _), keys = problem.query.shape, problem.key.shape[2]
    block_rows, block_keys = blocks.BLOCK_SIZE
    if not (1 <= block_rows <= LARGEST_BLOCK and 1 <= block_keys <= LARGEST_BLOCK):
        raise RuntimeError(
            f"block_mask's BLOCK_SIZE must be from 1 to {LARGEST_BLOCK}, got {blocks.BLOCK_SIZE}"
        )
    fits_any_length = block_rows == block_keys == LARGEST_BLOCK  # As PyTorch has it.
    made_for = blocks.seq_lengths
    if not fits_any_length and (surely(made_for[0] != rows) or surely(made_for[1] != keys)):
        raise RuntimeError(
            f"block_mask was made for {made_for[0]} rows and {made_for[1]} keys, got {rows} and "
            f"{keys}: make a new one for these lengths"
        )

    def shaped(name: str) -> Tensor | None:
        tensor, dims = getattr(blocks, name), 4 if name.endswith("indices") else 3
        if tensor is None:
            return None
        if tensor.is_floating_point() or tensor.dim() > dims:
            got = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise RuntimeError(f"{name} must be integers of at most {dims} dimensions, got {got}")
        if tensor.dim() < dims:
            tensor = tensor[(None,) * (dims - tensor.dim())]
        if surely(tensor.shape[0] > batch) or surely(tensor.shape[1] > heads):
            tensor = tensor[:batch, :heads]  # As in PyTorch, a mask may have entries to spare.
        return tensor if tensor.dtype == torch.int32 else tensor.int()

    functions = Functions(block_rows=block_rows, block_keys=block_keys)
    functions = functions.with_tensors([shaped(name) for name in BLOCK_LISTS])
    check_block_lists(problem, functions)
    return functions


def check_block_lists(problem: Problem, functions: Functions) -> None:
    batch, heads, rows, _ = problem.query.shape
    assert functions.kv_num_blocks is not None
    shape = tuple(functions.kv_num_blocks.shape)
    bands = -(-rows // functions.block_rows)
    sizes = zip(shape, (batch, heads), strict=False)
    misfits = [surely(own != 1) and surely(own != whole) for own, whole in sizes]
    if len(shape) != 3 or any(misfits) or surely(shape[2] < bands):
        raise RuntimeError(
            f"kv_num_blocks must have shape (1 or {batch}, 1 or {heads}, at least {bands}), "
            f"got {shape}"
        )
    if (functions.full_kv_num_blocks is None) != (functions.full_kv_indices is None):
        raise RuntimeError("full_kv_num_blocks and full_kv_indices must be given together")
    for name in BLOCK_LISTS:
        tensor, dims = getattr(functions, name), 4 if name.endswith("indices") else 3
        if tensor is None:
            continue
        if tensor.dtype != torch.int32 or tensor.dim() != dims or tensor.shape[:3] != shape:
            raise RuntimeError(
                f"{name} must be int32, of {dims} dimensions that begin with {shape}, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
        if tensor.device != problem.query.device:
            raise RuntimeError(
                f"block_mask must be on the query's {problem.query.device}, got {tensor.device}"
            )
