"""The inference fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` on the CPU.

Both end in one aten operator, which builds the whole score matrix and never calls PyTorch's
attention function. On CUDA it calls that function where it can, and needs no route of its own.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sdpa._api.flash_layout import run, varlen_problem
from sdpa._backends.pytorch import TORCH
from sdpa._compat.compiler import never_compiled
from sdpa._compat.operators import MULTI_HEAD_ATTENTION
from sdpa._core import tally
from sdpa._core.autocast import without_autocast
from sdpa._core.broadcasts import unexpanded
from sdpa._core.problem import Problem
from sdpa._dispatch.plan import attend
from sdpa._routing.state import NOT_ACTIVE, routing

_KEY_PADDING = 1  # as a `mask_type`
# With fewer scores than this, the Python below costs more than our kernel saves.
_FEWEST_SCORES = 1 << 14


def register(library: torch.library.Library) -> None:
    for dispatch_key in ("CPU", "NestedTensorCPU") if MULTI_HEAD_ATTENTION is not None else ():
        native = torch.library.get_kernel(MULTI_HEAD_ATTENTION, dispatch_key)
        library.impl(MULTI_HEAD_ATTENTION, partial(_route, native), dispatch_key, with_keyset=True)


@never_compiled
def _route(native: Any, keyset: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    reason = routing.why_not()
    if reason is NOT_ACTIVE:
        return native.call_boxed(keyset, *arguments)
    layer = _Layer(*arguments)
    reason = reason or layer.why_not()
    if reason is not None:
        kind = partial(tally.Kind, TORCH.name, "MultiheadAttention", reason)
        with tally.counting(kind, layer.query, layer.key):
            return native.call_boxed(keyset, *arguments)
    with torch.no_grad(), without_autocast(layer.query):
        return layer.run_nested() if layer.query.is_nested else layer.run_dense(), None


@dataclass(slots=True, eq=False)
class _Layer:
    """The aten operator's arguments. The inputs are `(batch, length, width)`."""

    query: Tensor
    key: Tensor
    value: Tensor
    width: int
    heads: int
    in_weight: Tensor
    in_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    mask: Tensor | None = None  # True hides a key. A float is added, as in training.
    need_weights: bool = True
    average_weights: bool = True
    mask_type: int | None = None

    def why_not(self) -> str | None:
        """PyTorch also gets whatever is malformed, and words the error."""
        tokens = self.query
        if self.need_weights:
            return "need_weights=True asks for the whole score matrix"
        if not (tokens is self.key is self.value and tokens.dim() == 3 and self.heads > 0):
            return "it is not batched self-attention"
        if tokens.is_nested and not (tokens.is_contiguous() and self.mask is None):
            return "its nested input is masked or not contiguous"
        if tokens.size(2) != self.width or self.width % self.heads:
            return "its width fits neither the input nor the heads"
        if self.mask is not None and self.mask.shape != self._mask_shape():
            return "its mask has an unusual shape"
        if self._count_scores() < _FEWEST_SCORES and not self._has_bias():
            return "PyTorch is faster at this size"
        return None

    def run_dense(self) -> Tensor:
        query, key, value = (part.transpose(1, 2) for part in self._project(self.query))
        out, _ = attend(Problem(query, key, value, mask=self._our_mask()))
        return linear(out.transpose(1, 2).flatten(2), self.out_weight, self.out_bias)

    def run_nested(self) -> Tensor:
        lengths = self._nested_lengths()
        starts, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), max(lengths)
        query, key, value = self._project(self.query.values().view(-1, self.width))
        out, _ = run(varlen_problem(query, key, value, starts, starts, longest, longest))
        out = linear(out.flatten(1), self.out_weight, self.out_bias)
        result = torch.empty_like(self.query)
        result.values().copy_(out.flatten())
        return result

    def _project(self, tokens: Tensor) -> tuple[Tensor, ...]:
        packed = linear(tokens, self.in_weight, self.in_bias)
        return packed.unflatten(-1, (3, self.heads, -1)).unbind(-3)

    def _nested_lengths(self) -> list[int]:
        return [sequence.shape[0] for sequence in self.query.unbind()]

    def _count_scores(self) -> int:
        """As PyTorch computes them, which pads a nested input."""
        tokens = self.query
        length = max(self._nested_lengths(), default=0) if tokens.is_nested else tokens.shape[1]
        return tokens.size(0) * self.heads * length * length

    def _mask_shape(self) -> tuple[int, ...]:
        batch, length, _ = self.query.shape
        is_padding = self.mask_type == _KEY_PADDING
        return (batch, length) if is_padding else (batch, self.heads, length, length)

    def _has_bias(self) -> bool:
        """PyTorch's kernel would misread one: it hides every key whose value is not zero."""
        if self.mask is None or not self.mask.is_floating_point():
            return False
        return bool(unexpanded(self.mask).nan_to_num(1, neginf=0).any())

    def _our_mask(self) -> Tensor | None:
        if self.mask is None:
            return None
        # The modules expand one mask over batch and heads.
        mask = unexpanded(self.mask[:, None, None] if self.mask_type == _KEY_PADDING else self.mask)
        if not mask.is_floating_point():
            return mask.logical_not()
        return mask if mask.dtype == self.query.dtype else mask.float()
