"""A self-attention layer whose heads are split across the ranks."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sdpa._core.options import BACKWARD_RESULTS
from sdpa.distributed._communication.arguments import check_local, check_multiple, name_and_size
from sdpa.distributed._communication.collectives import all_reduce, replicate
from sdpa.distributed._communication.roll_call import refusing_together
from sdpa.distributed._sequence.by_heads import HEAD_DIM, head_shard_forward
from sdpa.distributed._sequence.planning import call_form, plan_across_ranks, run_across_ranks
from sdpa.distributed._tensor_parallel.matmuls import (
    fused_all_gather_matmul,
    fused_matmul_reduce_scatter,
)

Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class TensorParallelAttention(nn.Module):
    """QKV projection, attention and output projection, with an equal run of heads on each rank.

    It maps `(batch, length, embed_dim)`, the same on every rank, to the like. With
    `sequence_parallel` it takes and returns `shard(x, 1)` instead. Its own gradients are
    complete: none needs summing over the group. Equally seeded ranks initialise the same layer at
    any number of ranks.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = False,
        sequence_parallel: bool = False,
        group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _, self.ranks = name_and_size(group)
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        _check_positive(embed_dim=embed_dim, num_heads=num_heads, num_kv_heads=num_kv_heads)
        if head_dim is None:
            check_multiple("without head_dim, embed_dim", embed_dim, num_heads)
            head_dim = embed_dim // num_heads
        _check_positive(head_dim=head_dim)
        check_multiple("num_heads (some for each KV head)", num_heads, num_kv_heads)
        check_multiple("num_kv_heads (some for each rank)", num_kv_heads, self.ranks)
        self.embed_dim, self.head_dim = embed_dim, head_dim
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.sequence_parallel, self.group = sequence_parallel, group

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        own_widths = [width // self.ranks for width in self._widths()]
        self.qkv_weight = parameter(sum(own_widths), embed_dim)
        self.out_weight = parameter(embed_dim, own_widths[0])
        self.qkv_bias = parameter(sum(own_widths)) if bias else None
        self.out_bias = parameter(embed_dim) if bias else None
        self.reset_parameters()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorParallelAttention":
        """A copy shares the process group, which cannot be copied."""
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self.group)] = self.group
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def reset_parameters(self) -> None:
        """Draws whole projections, as `nn.Linear` does, and keeps this rank's part."""
        like: dict[str, Any] = {"device": self.out_weight.device, "dtype": self.out_weight.dtype}
        bias = self.out_bias is not None
        self.load_projections(*[nn.Linear(*sizes, bias, **like) for sizes in self._linear_sizes()])

    @torch.no_grad()
    def load_projections(
        self, query: nn.Linear, key: nn.Linear, value: nn.Linear, out: nn.Linear
    ) -> None:
        """Copies this rank's part of a single-process layer's four projections."""
        whole = {"query": query, "key": key, "value": value, "out": out}
        for (name, linear), sizes in zip(whole.items(), self._linear_sizes(), strict=True):
            wanted = (*sizes, self.out_bias is not None)
            got = (linear.in_features, linear.out_features, linear.bias is not None)
            if got != wanted:
                raise RuntimeError(f"{name} must have (in, out, bias) = {wanted}, got {got}")
        rank, inputs = torch.distributed.get_rank(self.group), (query, key, value)
        self.qkv_weight.copy_(torch.cat([each.weight.chunk(self.ranks)[rank] for each in inputs]))
        self.out_weight.copy_(out.weight.chunk(self.ranks, 1)[rank])
        if self.qkv_bias is not None and self.out_bias is not None:
            self.qkv_bias.copy_(torch.cat([each.bias.chunk(self.ranks)[rank] for each in inputs]))
            self.out_bias.copy_(out.bias)

    def forward(self, x: Tensor, *, rotate: Rotate | None = None, **options: Any) -> Tensor:
        """Takes the options of `sdpa.attention` for all heads and the whole length, but no LSE.

        `rotate(query, key)` may embed positions in this rank's `(batch, heads, length, dim)`.
        Parameters that it uses get only these heads' terms of their gradients.
        """
        group_name, _ = name_and_size(self.group)
        with refusing_together("TensorParallelAttention", group_name, x):
            check_local(x=x)
            if x.dim() != 3 or x.shape[2] != self.embed_dim:
                raise RuntimeError(
                    f"x must have shape (batch, length, {self.embed_dim}), got {tuple(x.shape)}"
                )
            if options.get("return_lse"):
                raise RuntimeError("return_lse must be False in TensorParallelAttention")
        query, key, value = self._project_in(x, group_name)
        if rotate is not None:
            with refusing_together("TensorParallelAttention", group_name, x):
                query, key = rotate(query, key)
        heads = self._attend(query, key, value, group_name, options)
        return self._project_out(heads.transpose(1, 2).flatten(2), group_name)

    def extra_repr(self) -> str:
        return (
            f"{self.embed_dim}, {self.num_heads}, num_kv_heads={self.num_kv_heads}, "
            f"head_dim={self.head_dim}, sequence_parallel={self.sequence_parallel}"
        )

    def _project_in(self, x: Tensor, group_name: str) -> list[Tensor]:
        if self.sequence_parallel:
            qkv = fused_all_gather_matmul(x, self.qkv_weight.mT, 1, group=self.group, balanced=True)
            qkv = _add_bias(qkv, self.qkv_bias)
        else:
            with refusing_together("TensorParallelAttention", group_name, x):
                qkv = nn.functional.linear(_shared(x, group_name), self.qkv_weight, self.qkv_bias)
        parts = qkv.split([width // self.ranks for width in self._widths()], 2)
        return [part.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for part in parts]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, group_name: str, options: dict[str, Any]
    ) -> Tensor:
        with refusing_together("TensorParallelAttention", group_name, query):
            # The options describe all heads, so they are checked against views with that many.
            views = [_as_many_heads(tensor, self.num_heads) for tensor in (query, key, value)]
            planned = plan_across_ranks(views[0], views[1], views[2], options)
            problem = planned.folded.problem
            dtype = problem.query.dtype  # Autocast's choice.
            problem.query, problem.key, problem.value = [t.to(dtype) for t in (query, key, value)]
        for name in BACKWARD_RESULTS[3:]:
            if (tensor := getattr(problem, name)) is not None:
                setattr(problem, name, _shared(tensor, group_name))
        out = run_across_ranks(
            planned, partial(call_form, head_shard_forward, group_name, planned.backend)
        )
        assert isinstance(out, Tensor)
        return out

    def _project_out(self, heads: Tensor, group_name: str) -> Tensor:
        weight, bias = self.out_weight, self.out_bias
        if not self.sequence_parallel:
            return _add_bias(all_reduce(nn.functional.linear(heads, weight), group_name), bias)
        out = fused_matmul_reduce_scatter(heads, weight.mT, 1, group=self.group, balanced=True)
        return _add_bias(out, None if bias is None else _shared(bias, group_name))

    def _widths(self) -> list[int]:
        """Of the whole query, key and value projections."""
        heads = (self.num_heads, self.num_kv_heads, self.num_kv_heads)
        return [count * self.head_dim for count in heads]

    def _linear_sizes(self) -> list[tuple[int, int]]:
        widths = self._widths()
        return [*[(self.embed_dim, width) for width in widths], (widths[0], self.embed_dim)]


def _shared(tensor: Tensor, group_name: str) -> Tensor:
    """For a tensor that each rank uses in its own way: backward sums its gradient."""
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return replicate(tensor, group_name) if needs_grad else tensor


def _add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)


def _as_many_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor.narrow(HEAD_DIM, 0, 1).expand(-1, heads, -1, -1)


def _check_positive(**sizes: object) -> None:
    for name, size in sizes.items():
        if not (isinstance(size, int) and size > 0):
            raise RuntimeError(f"{name} must be a positive integer, got {size!r}")
