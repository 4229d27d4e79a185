"""The function that a model's attention layers call."""

import math
from typing import Any

import torch
from torch import Tensor

from sdpa._api.dense import Window, attention
from sdpa.integrations.transformers._masks import WindowMask

# Options that change the result, and that no mask accounts for.
_UNSUPPORTED = ("sinks", "block_indices")


def fused_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `(batch, heads, length, dim)`. Returns `(batch, length, heads, dim)` and no weights.

    As in eager attention, a sliding window comes from the mask and not from `sliding_window`.
    """
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise RuntimeError(
                f"fused_attention takes no {name}, got one from {type(module).__name__}: "
                'load this model with attn_implementation="eager"'
            )
    mask, window = _split(attention_mask, query, key)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if position_bias is not None:
        mask = _add_bias(mask, position_bias)
    if mask is not None and mask.dtype != query.dtype and mask.is_floating_point():
        mask = mask.float()
    out = attention(
        query,
        key,
        value,
        mask=mask,
        causal=attention_mask is None and bool(is_causal),
        window=window,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=dropout,
    )
    # No copy: the output's memory order follows the query's, which a projection left like this.
    return out.transpose(1, 2).contiguous(), None


def _split(mask: Tensor | None, query: Tensor, key: Tensor) -> tuple[Tensor | None, Window | None]:
    """The mask as the smallest tensor and the window that together say the same."""
    if not isinstance(mask, WindowMask):
        return mask, None
    if mask.dense is None and mask.shape[2:] == (query.shape[2], key.shape[2]):
        return mask.padding, mask.window
    return mask.materialise(), None


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
