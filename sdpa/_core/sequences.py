"""Cuts a problem with sequence tensors into dense ones. This reads the tensors on the host."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._core.checks import count_sequences
from sdpa._core.options import SEQUENCE_TABLES, UNBOUNDED
from sdpa._core.problem import Problem


class Places(NamedTuple):
    """The batch entry (or page) of some keys, and the slot in it."""

    entries: Tensor
    slots: Tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """As one batch entry."""
        return tensor[self.entries, :, self.slots].transpose(0, 1)[None]

    def add(self, total: Tensor, gathered: Tensor) -> None:
        """Sequences may share a place."""
        terms = gathered[0].transpose(0, 1)
        total.transpose(1, 2).index_put_((self.entries, self.slots), terms, accumulate=True)


def split_sequences(problem: Problem) -> list[Problem]:
    """Dense problems whose queries, joined along rows if packed or else batch, are the query."""
    query = problem.query
    no_tables: dict[str, Any] = {table.name: None for table in SEQUENCE_TABLES}
    dense = replace(problem, **no_tables)

    def sequence(index: int, rows: Tensor) -> Problem:
        span, slopes = key_span(problem, index), problem.alibi_slopes
        seen, part = within_window(dense, range(rows.shape[2]), rows.shape[2], len(span))
        return replace(
            part.with_keys(key_places(problem, index, span[seen]).gather),
            query=rows,
            alibi_slopes=slopes if slopes is None or len(slopes) == 1 else slopes[index, None],
            batch_offset=problem.batch_offset + index,
        )

    def unowned(rows: Tensor) -> Problem:
        keyless = dense.with_keys(lambda tensor: tensor[:, :, :0].float().sum(0, keepdim=True))
        return replace(keyless, query=rows, alibi_slopes=None, sinks=None)

    indices = range(count_sequences(problem))
    starts = row_starts(problem)
    if starts is None:
        return [sequence(index, query[index, None]) for index in indices] or [unowned(query)]
    before, *owned, after = query.tensor_split(starts, 2)
    return [unowned(before), *map(sequence, indices, owned), unowned(after)]


def within_window(problem: Problem, own: range, rows: int, keys: int) -> tuple[slice, Problem]:
    """The keys that a sequence's `own` rows see, and the options for those rows and keys alone."""
    diagonal = problem.diagonal + (keys - rows if problem.bottom_right else 0)
    left, right = problem.window_left, problem.window_right
    first = 0 if left == UNBOUNDED else min(max(own.start + diagonal - left, 0), keys)
    end = keys if right == UNBOUNDED else max(own.stop + diagonal + right, first)
    return slice(first, end if own else first), replace(
        problem,
        bottom_right=False,
        diagonal=diagonal + own.start - first,
        row_offset=problem.row_offset + own.start,
        key_offset=problem.key_offset + first,
    )


def row_starts(problem: Problem) -> list[int] | None:
    """`cu_seqlens_q`, checked."""
    if problem.cu_seqlens_q is None:
        return None
    starts = problem.cu_seqlens_q.tolist()
    _check_rising("cu_seqlens_q", starts, problem.query.shape[2])
    return starts


def key_span(problem: Problem, sequence: int) -> range:
    """The slots of a sequence's keys: in its batch entry, or in its pages laid end to end."""
    entry_size, table = problem.key.shape[2], problem.block_table
    first, capacity = 0, entry_size if table is None else entry_size * table.shape[1]
    if problem.cu_seqlens_k is not None:
        first, last = problem.cu_seqlens_k[sequence : sequence + 2].tolist()
        if table is not None:
            first, last = 0, last - first
        _check_rising("cu_seqlens_k", [first, last], capacity)
        capacity = last - first
    start = 0 if problem.key_starts is None else int(problem.key_starts[sequence])
    end = capacity if problem.key_ends is None else int(problem.key_ends[sequence])
    _check_rising("key_starts and key_ends", [start, end], capacity)
    return range(first + start, first + end)


def key_places(problem: Problem, sequence: int, span: range) -> Places:
    """Of the keys in a sequence's `span`."""
    entries, _, entry_size, _ = problem.key.shape
    table = problem.block_table
    slots = torch.arange(span.start, span.stop, device=problem.key.device)
    if table is not None:
        pages = table[sequence, slots // entry_size]
        _check_indices("block_table", pages, entries)
        return Places(pages, slots % entry_size)
    if problem.cache_index is not None:
        _check_indices("cache_index", problem.cache_index[sequence, None], entries)
        return Places(problem.cache_index[sequence].expand_as(slots), slots)
    return Places(torch.full_like(slots, sequence if problem.cu_seqlens_k is None else 0), slots)


def _check_rising(name: str, offsets: list[int], limit: int) -> None:
    bounded = [0, *offsets, limit]
    if bounded != sorted(bounded):
        raise RuntimeError(f"{name} must not decrease and must lie in [0, {limit}], got {offsets}")


def _check_indices(name: str, indices: Tensor, count: int) -> None:
    bad = indices[(indices < 0) | (indices >= count)]
    if len(bad):
        raise RuntimeError(f"{name} must hold indices in [0, {count}), got {int(bad[0])}")
