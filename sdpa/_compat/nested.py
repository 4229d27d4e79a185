"""What a jagged nested tensor does not tell in public, and where PyTorch serves its attention."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.import_hooks import when_imported
from sdpa._compat.probes import optional

Attention = Callable[..., Tensor]

_OPERATIONS, _ATTENTION = "torch.nested._internal.ops", "jagged_scaled_dot_product_attention"
_VIEW = "torch.nested._internal.nested_tensor:nested_view_from_values_offsets_lengths"


def ragged_dim(tensor: Tensor) -> int | None:
    """None unless the tensor is jagged."""
    return getattr(tensor, "_ragged_idx", None)


def cached_longest(tensor: Tensor) -> int | None:
    """The length of the longest sequence, if the tensor already knows it."""
    return getattr(tensor, "_maybe_max_seqlen", None)


def nested_like(model: Any, values: Tensor) -> Tensor:
    """A view of `values` with `model`'s sequences, in its second last dimension."""
    view = torch.nested.nested_tensor_from_jagged
    if not torch.compiler.is_dynamo_compiling():
        view = optional(_VIEW, view)  # The public one refuses to run under `make_fx`.
    extremes = getattr(model, "_maybe_min_seqlen", None), cached_longest(model)
    return view(values, model.offsets(), model.lengths(), model.dim() - 2, *extremes)


def wrap_jagged_attention(wrap: Callable[[Attention], Attention]) -> None:
    """A jagged tensor takes the call in Python, so it never reaches the dispatcher."""

    def hook(module: ModuleType) -> None:
        native = optional(f"{_OPERATIONS}:{_ATTENTION}", None)
        if native is not None:
            setattr(module, _ATTENTION, wrap(native))

    when_imported(_OPERATIONS, hook)
