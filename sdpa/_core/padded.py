"""A problem with sequence tensors as one padded batch, for a graph that cannot loop over them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa._core.options import SEQUENCE_TABLES
from sdpa._core.packing import places_of_tokens
from sdpa._core.problem import Problem
from sdpa._core.softmax import Softmax


def padded(problem: Problem) -> Problem:
    """For the formula: each sequence is a batch entry, with a `diagonal` of its own.

    The lengths are read from the tables when the graph runs, so `max_rows` and `max_keys` are
    never frozen into it.
    """
    query, starts = problem.query, problem.cu_seqlens_q
    rows: Any = query.shape[2]
    if starts is not None:
        first_rows, rows = _spans(starts)
        slots, is_used = _slots(first_rows, rows)
        query = query[0].transpose(0, 1)[slots * is_used].transpose(1, 2)

    first_keys, keys = _key_spans(problem, query.shape[0])
    slots, is_used = _slots(first_keys, keys)
    if problem.block_table is not None:
        is_used = is_used & ~_before_window(problem, slots - first_keys[:, None], keys - rows)
    entries, slots = _places(problem, slots * is_used)
    entries = entries * is_used

    def gathered(tensor: Tensor) -> Tensor:
        """Other slots may hold NaN, which a weight of zero would not remove."""
        tokens = tensor.transpose(1, 2)[entries, slots]
        return torch.where(is_used[..., None, None], tokens, 0).transpose(1, 2)

    changes: dict[str, Any] = {table.name: None for table in SEQUENCE_TABLES}
    changes |= {"query": query, "mask": is_used[:, None, None], "bottom_right": False}
    if problem.bottom_right:
        changes["diagonal"] = (problem.diagonal + keys - rows)[:, None, None]
    return replace(problem.with_keys(gathered), **changes)


def unpadded(problem: Problem, results: Softmax) -> Softmax:
    """The results of `padded(problem)`, laid out as those of `problem`."""
    if problem.cu_seqlens_q is None:
        return results
    sequence, position, is_owned = places_of_tokens(problem.cu_seqlens_q, problem.query.shape[2])

    def packed(result: Tensor, unowned: float) -> Tensor:
        tokens = result.transpose(1, 2)[sequence, position * is_owned]
        owned = is_owned[(..., *[None] * (tokens.dim() - 1))]
        return torch.where(owned, tokens, unowned).transpose(0, 1)[None]

    return Softmax(*map(packed, results, (0, -math.inf, 0)))


def _spans(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's first slot and length."""
    offsets = offsets.long()
    return offsets[:-1], offsets[1:] - offsets[:-1]


def _key_spans(problem: Problem, sequences: int) -> tuple[Tensor, Tensor]:
    """What `sequences.key_span` gives, for all sequences at once."""
    table, firsts = problem.block_table, problem.key.new_zeros(sequences, dtype=torch.int64)
    ends = firsts + problem.key.shape[2] * (1 if table is None else table.shape[1])
    if problem.cu_seqlens_k is not None:
        offsets, ends = _spans(problem.cu_seqlens_k)
        firsts = offsets if table is None else firsts
    starts = 0 if problem.key_starts is None else problem.key_starts.long()
    ends = ends if problem.key_ends is None else problem.key_ends.long()
    return firsts + starts, ends - starts


def _slots(firsts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`(sequences, longest)` slots, and which of them belong to their sequence."""
    longest = torch.sym_max(lengths.max().item(), 1)
    positions = torch.arange(longest, device=firsts.device)
    return firsts[:, None] + positions, positions < lengths[:, None]


def _before_window(problem: Problem, keys: Tensor, spare_keys: Tensor) -> Tensor:
    """The pages of these keys may have been freed."""
    first_row = problem.diagonal + spare_keys[:, None] * int(problem.bottom_right)
    return (keys < first_row - problem.window_left) & bool(problem.window_left >= 0)


def _places(problem: Problem, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The batch entry (or page) of each slot, and the slot within it."""
    if problem.block_table is not None:
        page = problem.key.shape[2]
        return problem.block_table.long().gather(1, slots // page), slots % page
    if problem.cache_index is not None:
        return problem.cache_index.long()[:, None], slots
    if problem.cu_seqlens_k is not None:
        return torch.zeros_like(slots), slots
    return torch.arange(slots.shape[0], device=slots.device)[:, None], slots
