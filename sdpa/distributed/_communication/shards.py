"""Which part of a dimension each rank holds.

Balanced, it is cut into `2 * ranks` chunks, and rank `r` holds the `r`-th from the start and the
`r`-th from the end: under a causal mask every rank then has the same work. Otherwise rank `r` holds
the `r`-th of `ranks` chunks.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """Consecutive positions, which begin at `local` in a shard and at `start` in the whole."""

    local: int
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length

    def of_shard(self, shard: Tensor, dim: int) -> Tensor:
        return shard.narrow(dim, self.local, self.length)

    def of_whole(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, self.start, self.length)


def spans(rank: int, ranks: int, shard_length: int, balanced: bool) -> list[Span]:
    if not balanced:
        return [Span(0, rank * shard_length, shard_length)]
    chunk = shard_length // 2
    return [Span(0, rank * chunk, chunk), Span(chunk, (2 * ranks - 1 - rank) * chunk, chunk)]


def chunks_per_rank(balanced: bool) -> int:
    return 2 if balanced else 1


def resized(tensor: Tensor, dim: int, length: int) -> list[int]:
    """The shape of `tensor` with another `length` along `dim`."""
    return [length if each == dim else size for each, size in enumerate(tensor.shape)]


def take(whole: Tensor, dim: int, rank: int, ranks: int, balanced: bool) -> Tensor:
    """A contiguous copy of one rank's shard."""
    own = spans(rank, ranks, whole.shape[dim] // ranks, balanced)
    return torch.cat([span.of_whole(whole, dim) for span in own], dim).contiguous()


def split(whole: Tensor, dim: int, ranks: int, balanced: bool) -> Tensor:
    """Every rank's shard, stacked."""
    shards = whole.new_empty((ranks, *resized(whole, dim, whole.shape[dim] // ranks)))
    for rank, shard in enumerate(shards):
        for span in spans(rank, ranks, shard.shape[dim], balanced):
            span.of_shard(shard, dim).copy_(span.of_whole(whole, dim))
    return shards


def join(shards: Tensor, dim: int, balanced: bool) -> Tensor:
    """The inverse of `split`."""
    ranks, shard_length = len(shards), shards[0].shape[dim]
    whole = shards.new_empty(resized(shards[0], dim, ranks * shard_length))
    for rank, shard in enumerate(shards):
        for span in spans(rank, ranks, shard_length, balanced):
            span.of_whole(whole, dim).copy_(span.of_shard(shard, dim))
    return whole
