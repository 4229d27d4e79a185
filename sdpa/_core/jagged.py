"""A problem on jagged nested tensors, as one on packed sequences.

The values of a `(batch, heads, ragged, dim)` tensor are `(heads, total, dim)`, so they are packed
already, unless the tensor has `lengths` that leave holes between its sequences.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa._compat.nested import cached_longest, nested_like, ragged_dim
from sdpa._core.host import may_read
from sdpa._core.packing import places_of_tokens
from sdpa._core.problem import Problem, Result, Run


def can_pack(problem: Problem) -> bool:
    """Whether it is over one batch of sequences, with nothing that counts a batch's positions."""
    dim = ragged_dim(problem.query)
    for tensor in (problem.query, problem.key, problem.value):
        if dim is None or dim > 2 or ragged_dim(tensor) != dim:
            return False
        shape = tensor.shape
        if len(shape) != dim + 2 or shape[0] != problem.query.size(0):
            return False
    positional = problem.mask, problem.score_mod, problem.block_mask
    return all(each is None for each in positional) and not problem.has_scales()


@dataclass(slots=True)
class _Sequences:
    """One jagged tensor, packed."""

    tokens: Tensor  # (1, heads, total, dim)
    offsets: Tensor
    longest: int  # 0 is unknown.
    slots: Tensor | None  # Where each token lay among the values, if there were holes.


@dataclass(slots=True)
class Jagged:
    """One call of the operators, whose results are nested as `query` is."""

    problem: Problem
    query: Any
    slots: Tensor | None

    def run(self, run: Run) -> Result:
        out, lse = run(self.problem)
        return self._nested(out), None if lse is None else self._nested(lse)

    def _nested(self, result: Tensor) -> Tensor:
        """Tokens are outermost in memory, as in PyTorch's result, so heads can be merged."""
        query, tokens = self.query, result.squeeze(0).transpose(0, 1)
        if self.slots is not None:
            total = query.values().shape[-2]
            spread = tokens.new_zeros((total + 1, *tokens.shape[1:]))
            tokens = spread.index_copy(0, self.slots, tokens)[:total]
        tokens = tokens.contiguous()
        return nested_like(query, tokens.transpose(0, 1) if query.dim() == 4 else tokens.squeeze(1))


def pack(problem: Problem) -> Jagged:
    """For a problem that `can_pack`. The packed one is not yet normalised."""
    query = _packed(problem.query)
    key = query if problem.key is problem.query else _packed(problem.key)
    value = key if problem.value is problem.key else _packed(problem.value)
    if query.tokens.is_cpu and may_read(query.offsets, query.tokens):
        _check(query, key, value)
    packed = replace(problem, query=query.tokens, key=key.tokens, value=value.tokens)
    packed.cu_seqlens_q, packed.max_rows = query.offsets, query.longest
    packed.cu_seqlens_k, packed.max_keys = key.offsets, key.longest
    return Jagged(packed, problem.query, query.slots)


def _packed(tensor: Any) -> _Sequences:
    values, offsets, lengths, slots = tensor.values(), tensor.offsets(), tensor.lengths(), None
    if lengths is not None:
        starts, offsets, total = offsets, pad(lengths.cumsum(0), (1, 0)), values.shape[-2]
        # Where the lengths cannot be read, there is room for all values. Spare slots are `total`.
        count = int(offsets[-1]) if may_read(offsets, values) else total
        sequence, position, is_owned = places_of_tokens(offsets, count)
        slots = torch.where(is_owned, starts[sequence] + position, total)
        values = values.index_select(-2, slots * is_owned)
    tokens = values[(None,) * (4 - values.dim())]
    return _Sequences(tokens, offsets.int(), _longest(tensor, offsets, values), slots)


def _longest(tensor: Tensor, offsets: Tensor, values: Tensor) -> int:
    """A GPU sizes its grid by it. On the CPU, PyTorch forgives a wrong cached length."""
    cached = None if values.is_cpu else cached_longest(tensor)
    if cached is None and may_read(offsets, values) and len(offsets) > 1:
        return int(offsets.diff().max())
    return 0 if cached is None else cached


def _check(query: _Sequences, key: _Sequences, value: _Sequences) -> None:
    if key is not value and not torch.equal(key.offsets, value.offsets):
        raise RuntimeError(
            "key and value must have sequences of the same lengths, "
            f"got {key.offsets.diff().tolist()} and {value.offsets.diff().tolist()}"
        )
    if query.slots is not None and len(query.slots.unique()) < len(query.slots):
        raise RuntimeError("the query's sequences must not overlap, since the result's would too")
