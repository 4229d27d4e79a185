"""Holds a direct call of an operator written in Python to the letter of docs/ops.md."""

import torch
from torch import Tensor

from sdpa._core.checks import check_inputs, check_options, count_sequences
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._ops.cache import check_like

_FARTHEST = 2**48
_COUNTS = ("batch_offset", "head_offset", "row_offset", "key_offset", "max_rows", "max_keys")
_TABLES = ("cu_seqlens_q", "cu_seqlens_k", "key_starts", "key_ends", "cache_index", "block_table")


def check_forward(problem: Problem) -> None:
    query = problem.query
    for name, rank in (("query", 4), ("key", 4), ("value", 4), ("mask", 4), ("alibi_slopes", 2)):
        tensor = getattr(problem, name)
        if tensor is not None and tensor.dim() != rank:
            raise RuntimeError(f"{name} must have {rank} dimensions, got {tuple(tensor.shape)}")
    if check_inputs(problem) is not None:
        shapes = [tuple(tensor.shape) for tensor in (query, problem.key, problem.value)]
        raise RuntimeError(
            "query, key and value must have one batch size, and head counts that divide the "
            f"query's, got {shapes}"
        )
    for name in ("window_left", "window_right"):
        _check_between(name, getattr(problem, name), -1, 2**63 - 1)
    check_options(problem, None)
    for name in (*_COUNTS, "num_splits"):
        _check_between(name, getattr(problem, name), 0, _FARTHEST)
    _check_between("diagonal", problem.diagonal, -_FARTHEST, _FARTHEST)

    wide, heads = [accumulation_dtype(query.dtype)], query.shape[1]
    if problem.alibi_slopes is not None:
        sequences = 1 if len(problem.alibi_slopes) == 1 else count_sequences(problem)
        _check_tensor("alibi_slopes", problem.alibi_slopes, (sequences, heads), wide, query)
    if problem.sinks is not None:
        _check_tensor("sinks", problem.sinks, (heads,), wide, query)
    if problem.dropout_p:
        if problem.seed is None:
            raise RuntimeError(f"dropout_p is {problem.dropout_p}, which needs a seed")
        _check_tensor("seed", problem.seed, (1,) * problem.seed.dim(), [torch.int64], query)
    for name in ("query", "key", "value", "mask", *_TABLES):
        _check_storage(name, getattr(problem, name))


def check_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    saved: tuple[Tensor, Tensor, Tensor],
    needs_mask_grad: bool,
    problem: Problem,
) -> None:
    check_forward(problem)
    if problem.cache_index is not None or problem.block_table is not None:
        raise RuntimeError("attention through cache_index or block_table has no gradient")
    if needs_mask_grad and (problem.mask is None or problem.mask.dtype == torch.bool):
        raise RuntimeError("needs_mask_grad needs a floating-point mask")
    query, (out, row_max, row_sum) = problem.query, saved
    rows, wide = tuple(query.shape[:3]), accumulation_dtype(query.dtype)
    for name, tensor in (("grad_out", grad_out), ("out", out)):
        _check_tensor(name, tensor, (*rows, problem.value.shape[3]), [query.dtype, wide], query)
    for name, per_row in (("row_max", row_max), ("row_sum", row_sum), ("grad_lse", grad_lse)):
        if per_row is not None:
            _check_tensor(name, per_row, rows, [wide], query)


def _check_between(name: str, number: int, least: int, most: int) -> None:
    if not least <= number <= most:
        raise RuntimeError(f"{name} must be between {least} and {most}, got {number}")


def _check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: list[torch.dtype], query: Tensor
) -> None:
    check_like(name, tensor, shape, dtypes, query.device)
    _check_storage(name, tensor)


def _check_storage(name: str, tensor: Tensor | None) -> None:
    """Sharded training frees a parameter's storage and leaves its shape."""
    if tensor is None or tensor.numel() == 0:
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
    needed, held = (last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if needed > held:
        raise RuntimeError(f"{name} needs {needed} bytes of storage, got {held}")
