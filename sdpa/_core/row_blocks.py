"""Any derivative from the formula, in linear memory.

No row's result depends on another row, so each derivative is a sum over blocks of rows. Autograd
takes one block's term, and then lets go of its scores.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa._compat.autograd import private_autograd
from sdpa._core.autocast import without_autocast
from sdpa._core.checks import count_sequences
from sdpa._core.derivative import (
    LSE,
    OUT,
    REVERSE,
    Derivative,
    Role,
    Tensors,
    new_result,
    roles_of,
)
from sdpa._core.formula import dense_attention
from sdpa._core.options import SEQUENCE_TABLES
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.sequences import Places, key_places, key_span, row_starts, within_window

# A GPU needs larger blocks to hide its launches. With fewer rows, the keys' gradients cost most.
_SCORES_ON_CPU, _SCORES_ELSEWHERE, _FEWEST_ROWS = 1 << 17, 1 << 23, 8
_ALL = slice(None)


class _Block(NamedTuple):
    """Some rows of a sequence, or of the whole batch, and the keys in their windows."""

    problem: Problem  # Its options and scales are the block's. Its variables are replaced.
    corner: tuple[int, int]  # The first row and key, counted within the sequence.
    sequences: slice
    rows: tuple[slice, ...]
    keys: tuple[slice, ...]
    places: Places | None  # Instead of `keys`, where a table says where they lie.

    def add(self, total: Tensor, role: Role, term: Tensor) -> None:
        if role in ("key", "value") and self.places is not None:
            self.places.add(total, term)
        else:
            self.part_of(total, role).add_(term)

    def part_of(self, tensor: Tensor, role: Role) -> Tensor:
        if role in ("query", OUT, LSE):
            return tensor[self.rows]
        if role in ("key", "value"):
            return tensor[self.keys] if self.places is None else self.places.gather(tensor)
        places = {
            "mask": (_ALL, _ALL, self.rows[2], self.keys[2]),
            "alibi_slopes": [self.sequences],
        }
        sizes = zip(places.get(str(role), ()), tensor.shape, strict=False)
        return tensor[tuple([_ALL if size == 1 else place for place, size in sizes])]


def derivative_in_blocks(derivative: Derivative) -> list[Tensor]:
    """The wanted results. They have no history."""
    problem, modes, wanted = derivative.problem, derivative.modes, derivative.wanted
    wide, result_roles = accumulation_dtype(problem.query.dtype), derivative.wanted_roles()
    operands = list(zip(derivative.operands(), roles_of(problem, modes).operands, strict=True))

    def widened(part: Tensor, role: Role) -> Tensor:
        keeps_dtype = isinstance(role, int) or not part.is_floating_point()
        return part.detach().to(part.dtype if keeps_dtype else wide, copy=part.is_inference())

    with private_autograd(), without_autocast(problem.query):
        results = [new_result(problem, role).zero_() for role in result_roles]
        sums = [each.to(torch.promote_types(each.dtype, wide)) for each in results]
        for block in _row_blocks(problem):
            parts = [x if x is None else widened(block.part_of(x, at), at) for x, at in operands]
            terms = _differentiate(block, modes, parts, wanted, keeps_graph=False)
            terms = [term for term, is_wanted in zip(terms, wanted, strict=True) if is_wanted]
            for total, role, term in zip(sums, result_roles, terms, strict=True):
                if term is not None:
                    block.add(total, role, term)
        return [result.copy_(total) for result, total in zip(results, sums, strict=True)]


def _differentiate(
    block: _Block, modes: str, operands: Tensors, wanted: Sequence[bool], keeps_graph: bool = True
) -> Tensors:
    if not modes:
        return dense_attention(block.problem.with_variables(operands), block.corner)
    count = len(roles_of(block.problem, modes[:-1]).operands)
    inputs, directions = list(operands[:count]), operands[count:]
    is_reverse, given = modes[-1] == REVERSE, [each is not None for each in directions]
    moving: list[Tensor | None] = [None] * count
    for at, (tensor, moves) in enumerate(zip(inputs, wanted if is_reverse else given, strict=True)):
        if moves and tensor is not None:
            # A view of its own leaves out the paths that only a later step differentiates.
            own = tensor[...] if tensor.requires_grad else tensor.detach().requires_grad_()
            inputs[at] = moving[at] = own
    results = _differentiate(block, modes[:-1], inputs, given if is_reverse else wanted)
    if is_reverse:
        return _pull_back(results, directions, moving, keeps_graph)
    # Forward mode does not nest, so a tangent is the gradient of a gradient, by its cotangent.
    cotangents = [
        torch.zeros_like(result, requires_grad=True) if is_wanted and result is not None else None
        for result, is_wanted in zip(results, wanted, strict=True)
    ]
    grads = _pull_back(results, cotangents, moving, keeps_graph=True)
    return _pull_back(grads, directions, cotangents, keeps_graph)


def _pull_back(
    results: Tensors, cotangents: Tensors, inputs: Tensors, keeps_graph: bool
) -> Tensors:
    pairs = [
        (result, cotangent)
        for result, cotangent in zip(results, cotangents, strict=True)
        if result is not None and result.requires_grad and cotangent is not None
    ]
    sources = [each for each in inputs if each is not None]
    if not (pairs and sources):
        return [None] * len(inputs)
    outputs, upstream = zip(*pairs, strict=True)
    grads = torch.autograd.grad(
        outputs, sources, upstream, create_graph=keeps_graph, allow_unused=True
    )
    remaining = iter(grads)
    return [None if each is None else next(remaining) for each in inputs]


def _row_blocks(problem: Problem) -> Iterator[_Block]:
    if not problem.has_sequences():
        rows, keys = range(problem.query.shape[2]), range(problem.key.shape[2])
        yield from _blocks_of(problem, _ALL, (_ALL, rows), (_ALL, keys))
        return
    no_tables: dict[str, Any] = {table.name: None for table in SEQUENCE_TABLES}
    starts = row_starts(problem)
    for index in range(count_sequences(problem)):
        own = slice(index, index + 1)
        rows = (
            range(problem.query.shape[2]) if starts is None else range(*starts[index : index + 2])
        )
        yield from _blocks_of(
            replace(problem, **no_tables, batch_offset=problem.batch_offset + index),
            own,
            (own if starts is None else _ALL, rows),
            (own if problem.cu_seqlens_k is None else _ALL, key_span(problem, index)),
            partial(key_places, problem, index) if problem.is_indirect() else None,
        )


def _blocks_of(
    problem: Problem,
    sequences: slice,
    of_rows: tuple[slice, range],
    of_keys: tuple[slice, range],
    look_up: Callable[[range], Places] | None = None,
) -> Iterator[_Block]:
    """`of_rows` and `of_keys` are the batch entries, and the places in them, that it covers."""
    (query_batch, rows), (key_batch, keys) = of_rows, of_keys
    scores_in_a_row = problem.query[query_batch].shape[:2].numel() * len(keys)
    most_scores = _SCORES_ON_CPU if problem.query.is_cpu else _SCORES_ELSEWHERE
    height = max(most_scores // max(scores_in_a_row, 1), _FEWEST_ROWS)
    for row in range(0, len(rows), height):
        own = range(row, min(row + height, len(rows)))
        seen, part = within_window(problem, own, len(rows), len(keys))
        own_rows = query_batch, _ALL, slice(rows.start + own.start, rows.start + own.stop)
        own_keys = key_batch, _ALL, slice(keys[seen].start, keys[seen].stop)
        places = None if look_up is None else look_up(keys[seen])
        part = part.with_keys(itemgetter(own_keys) if places is None else places.gather)
        yield _Block(part, (row, seen.start), sequences, own_rows, own_keys, places)
