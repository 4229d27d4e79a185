"""One attention call: its shape, its inputs and its cost."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# One call. It returns the output, followed by the gradients when training.
Step = Callable[[], Sequence[Tensor]]


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    grad_out: Tensor | None


@dataclass(frozen=True)
class Workload:
    batch: int
    heads: int
    rows: int
    dim: int
    _: KW_ONLY
    keys: int = 0  # As many as rows by default.
    kv_heads: int = 0  # As many as heads by default.
    dtype: str = "float32"
    causal: bool = False
    cached: bool = False  # Keys and values come from a (batch, heads, length, dim) cache.
    mask: Literal["padding", "left padding", "window", "documents", "bias"] | None = None
    training: bool = False
    dropout_p: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", self.keys or self.rows)
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.grouped else self.heads
        length = self.rows if self.rows == self.keys else f"{self.rows}/{self.keys}"
        traits = [
            f"{self.batch} x {heads} x {length} x {self.dim}",
            self.dtype != "float32" and self.dtype,
            self.causal and "causal",
            self.mask,
            self.training and "training",
            self.dropout_p and "dropout",
        ]
        return ", ".join(str(trait) for trait in traits if trait)

    @property
    def grouped(self) -> bool:
        return self.heads != self.kv_heads

    @property
    def flops(self) -> float:
        """Those of the matrix products: two in forward and five more in backward.

        Scores above a causal diagonal do not count; scores under a mask do.
        """
        keys_per_row = (self.keys + 1) / 2 if self.causal else self.keys
        products = 7 if self.training else 2
        return 2 * products * self.batch * self.heads * self.rows * keys_per_row * self.dim

    @property
    def kv_bytes(self) -> int:
        itemsize: int = getattr(torch, self.dtype).itemsize
        return 2 * self.batch * self.kv_heads * self.keys * self.dim * itemsize

    def shrunk(self) -> "Workload":
        """The same kind of call, small enough for a smoke test."""
        rows, keys = (max(length // 32, min(length, 4)) for length in (self.rows, self.keys))
        return replace(self, batch=min(self.batch, 2), rows=rows, keys=keys)

    def inputs(self) -> Inputs:
        torch.manual_seed(0)
        return Inputs(
            self._tensor(self.heads, self.rows).requires_grad_(self.training),
            self._tensor(self.kv_heads, self.keys, self.cached).requires_grad_(self.training),
            self._tensor(self.kv_heads, self.keys, self.cached).requires_grad_(self.training),
            self._mask(),
            self._tensor(self.heads, self.rows) if self.training else None,
        )

    def step(self, attend: Callable[..., Tensor], inputs: Inputs) -> Step:
        """The call to `attend`, which has the signature of PyTorch's SDPA."""
        *tensors, grad_out = inputs
        arguments, grouped = (*tensors, self.dropout_p, self.causal), self.grouped
        leaves = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]

        def run() -> Sequence[Tensor]:
            out = attend(*arguments, enable_gqa=grouped)
            return (out.detach(), *torch.autograd.grad(out, leaves, grad_out)) if leaves else (out,)

        return run

    def _tensor(self, heads: int, length: int, cached: bool = False) -> Tensor:
        dtype = getattr(torch, self.dtype)
        if cached:
            # Sequences are copies of one, since drawing a whole cache takes longer than timing it.
            return torch.randn(heads, length, self.dim).to(dtype).repeat(self.batch, 1, 1, 1)
        # As a model's projections leave them.
        return torch.randn(self.batch, length, heads, self.dim).to(dtype).transpose(1, 2)

    def _mask(self) -> Tensor | None:
        """Dense, as transformers passes it."""
        if self.mask is None:
            return None
        if self.mask == "bias":
            bias = torch.randn(1, self.heads, self.rows, self.keys)
            return bias.to(getattr(torch, self.dtype)).requires_grad_(self.training)
        row, key = torch.arange(self.rows).unsqueeze(1), torch.arange(self.keys)
        padding = torch.linspace(0, 0.7 * self.keys, self.batch).view(-1, 1, 1, 1)
        match self.mask:
            case "padding":
                visible = key < self.keys - padding
            case "left padding":
                visible = (key <= row) & (key >= padding)
            case "window":
                visible = (key <= row) & (row - key <= self.keys // 6)
            case "documents":
                starts = torch.tensor([0.1, 0.35, 0.4, 0.7, 0.85]) * self.keys
                document = torch.bucketize(key, starts)
                visible = (key <= row) & (document[key] == document[row])
        return visible.expand(self.batch, 1, self.rows, self.keys).contiguous()
