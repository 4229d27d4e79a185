"""The functions that a model's attention layers call.

They take `(batch, heads, length, dim)`, and return `(batch, length, heads, dim)` and no weights.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sdpa._api.dense import Window, attention
from sdpa.integrations.transformers._masks import WindowMask
from sdpa.integrations.transformers._packed import (
    attend_packed,
    offsets_of,
    window_of_batched_requests,
    within_sequences,
)
from sdpa.integrations.transformers._quantized import QuantizedStates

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
    """As in eager attention, a sliding window comes from the mask and not from `sliding_window`."""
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
        mask = _add_bias(mask, position_bias, -math.inf)
    return _attend(
        *(query, key, value, mask, offsets_of(query, others)),
        causal=attention_mask is None and bool(is_causal),
        window=window,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=dropout,
    )


def default_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Gives what transformers' own "sdpa" function does, from the masks that it makes for that."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = bool(query.shape[2] > 1 and attention_mask is None and is_causal)
    mask, window, offsets = attention_mask, None, offsets_of(query, others)
    if offsets is not None and (window := window_of_batched_requests(module, others)) is not None:
        mask = None
    if position_bias is not None:
        mask = _add_bias(mask, position_bias, torch.finfo(position_bias.dtype).min)
    return _attend(
        *(query, key, value, mask, offsets),
        causal=causal,
        window=window,
        align="top_left" if causal else "bottom_right",  # A static cache's unused slots come last.
        scale=scaling,
        softcap=softcap,
        dropout_p=dropout,
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    offsets: tuple[Tensor, Tensor] | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if isinstance(key, QuantizedStates) and isinstance(value, QuantizedStates):
        key, options["key_scales"] = key.values_and_scales()
        value, options["value_scales"] = value.values_and_scales()
    key, value = [x.plain() if isinstance(x, QuantizedStates) else x for x in (key, value)]
    if mask is not None and mask.dtype != query.dtype and mask.is_floating_point():
        mask = mask.float()
    if offsets is None:
        out = attention(query, key, value, mask=mask, **options)
    elif mask is None:
        out = attend_packed(query, key, value, offsets, **options)
    else:
        out = attention(
            query, key, value, mask=within_sequences(mask, query, key, offsets), **options
        )
    # No copy: the output's memory order follows the query's, which a projection left like this.
    return out.transpose(1, 2).contiguous(), None


def _split(mask: Tensor | None, query: Tensor, key: Tensor) -> tuple[Tensor | None, Window | None]:
    """The mask as the smallest tensor and the window that together say the same."""
    if not isinstance(mask, WindowMask):
        return mask, None
    if torch.compiler.is_exporting():  # It would keep this input's padding as a constant.
        raise RuntimeError("a strict export needs a plain mask as its input: pass mask.clone()")
    if mask.dense is None and mask.shape[2:] == (query.shape[2], key.shape[2]):
        return mask.padding, mask.window
    return mask.plain(), None


def _add_bias(mask: Tensor | None, bias: Tensor, hidden: float) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, hidden) if mask.dtype == torch.bool else bias + mask
