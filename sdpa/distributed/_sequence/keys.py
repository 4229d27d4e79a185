"""Keys and values at some positions of the sequence, and which positions each rank's rows see."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._core.softmax import LENGTH_DIM
from sdpa.distributed._communication import shards
from sdpa.distributed._communication.shards import Span

Spans = tuple[Span, ...]


class Keys(NamedTuple):
    """A key and a value, or their gradients, which hold `spans` one after the other."""

    spans: Spans
    tensors: Sequence[Tensor]

    def at(self, span: Span) -> list[Tensor]:
        """Views of the positions of `span`, which one of `spans` must include."""
        (outer,) = [each for each in self.spans if each.start <= span.start < each.end]
        first = outer.local + span.start - outer.start
        return [tensor.narrow(LENGTH_DIM, first, span.length) for tensor in self.tensors]

    def new_empty(self, spans: Spans, dtype: torch.dtype | None = None) -> "Keys":
        length = sum(span.length for span in spans)
        shapes = [shards.resized(tensor, LENGTH_DIM, length) for tensor in self.tensors]
        return Keys(spans, [self.tensors[0].new_empty(shape, dtype=dtype) for shape in shapes])

    def packed(self, spans: Spans) -> "Keys":
        """Only `spans`, contiguous and so ready to send."""
        if spans == self.spans:
            return Keys(spans, [tensor.contiguous() for tensor in self.tensors])
        packed = self.new_empty(spans)
        for span in spans:
            for target, source in zip(packed.at(span), self.at(span), strict=True):
                target.copy_(source)
        return packed

    def add(self, terms: "Keys") -> None:
        for span in terms.spans:
            add_each(self.at(span), terms.at(span))


def add_each(totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.add_(term)


class Reach(NamedTuple):
    """The window over a sharded sequence. `rows` and `keys` are the lengths of a shard."""

    ranks: int
    rows: int
    keys: int
    diagonal: int  # Of the whole sequence's first row.
    left: int
    right: int

    @staticmethod
    def of(problem: Problem, ranks: int) -> "Reach":
        rows, keys = problem.query.shape[LENGTH_DIM], problem.key.shape[LENGTH_DIM]
        diagonal = problem.diagonal + ((keys - rows) * ranks if problem.bottom_right else 0)
        return Reach(ranks, rows, keys, diagonal, problem.window_left, problem.window_right)

    def own_rows(self, rank: int) -> Spans:
        return _chunks(rank, self.ranks, self.rows)

    def own_keys(self, rank: int) -> Spans:
        return _chunks(rank, self.ranks, self.keys)

    def visible(self, rows: Span, keys: Span) -> range:
        """The positions among `keys` that any of `rows` sees."""
        begin, end = keys.start, keys.end
        if self.left != UNBOUNDED:
            begin = max(begin, rows.start + self.diagonal - self.left)
        if self.right != UNBOUNDED:
            end = min(end, rows.end + self.diagonal + self.right)
        return range(begin, end)

    # A ring asks this for every turn, and the answers cost time in proportion to its size.
    @lru_cache(maxsize=4096)  # noqa: B019 (a Reach is six integers)
    def seen(self, owner: int, hops: range) -> Spans:
        """The least span of each chunk of `owner` with all that the ranks `hops` after it see."""
        rows = [span for hop in hops for span in self.own_rows((owner + hop) % self.ranks)]
        spans, local = [], 0
        for keys in self.own_keys(owner):
            if visible := [each for span in rows if (each := self.visible(span, keys))]:
                begin, end = min(each.start for each in visible), max(each.stop for each in visible)
                spans.append(Span(local, begin, end - begin))
                local += end - begin
        return tuple(spans)


def _chunks(rank: int, ranks: int, shard_length: int) -> Spans:
    return tuple(shards.spans(rank, ranks, shard_length, balanced=True)) if shard_length else ()
