"""The functions that a model's attention layers call.

They take `(batch, heads, length, dim)`, and return `(batch, length, heads, dim)` and no weights.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sdpa._api.dense import Window, attention
from sdpa.integrations.transformers._architectures import says_causal
from sdpa.integrations.transformers._masks import WindowMask
from sdpa.integrations.transformers._packed import (
    Packing,
    attend_packed,
    packing_of,
    split_further,
    window_of_batched_requests,
    within_sequences,
)
from sdpa.integrations.transformers._quantized import QuantizedStates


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
    sinks: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """As in eager attention, a sliding window comes from the mask and not from `sliding_window`."""
    if block_indices is not None:
        raise RuntimeError(
            f"fused_attention takes no block_indices, got one from {type(module).__name__}: "
            'load this model with attn_implementation="eager"'
        )
    mask, window, offsets = _split(attention_mask, query, key)
    if is_causal is None:
        is_causal = attention_mask is None and says_causal(module)
    packing = packing_of(query, key, others, getattr(module, "is_causal", False))
    if position_bias is not None:
        mask = _add_bias(mask, position_bias, -math.inf)
    out = _attend(
        *(query, key, value, mask, packing if offsets is None else split_further(packing, offsets)),
        causal=attention_mask is None and bool(is_causal),
        window=window,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=dropout,
        return_lse=sinks is not None,
    )
    return _rows_first(out if sinks is None else _with_sink_per_row(out, sinks)), None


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
    mask, packing = attention_mask, packing_of(query, key, others, is_causal)
    window = None if packing is None else window_of_batched_requests(module, mask, others)
    if window is not None:
        mask = None
    if position_bias is not None:
        mask = _add_bias(mask, position_bias, torch.finfo(position_bias.dtype).min)
    out = _attend(
        *(query, key, value, mask, packing),
        causal=causal,
        window=window,
        align="top_left" if causal else "bottom_right",  # A static cache's unused slots come last.
        scale=scaling,
        softcap=softcap,
        dropout_p=dropout,
    )
    return _rows_first(out), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    packing: Packing | None,
    **options: Any,
) -> Any:
    if isinstance(key, QuantizedStates) and isinstance(value, QuantizedStates):
        key, options["key_scales"] = key.values_and_scales()
        value, options["value_scales"] = value.values_and_scales()
    key, value = [x.plain() if isinstance(x, QuantizedStates) else x for x in (key, value)]
    if mask is not None and mask.dtype != query.dtype and mask.is_floating_point():
        mask = mask.float()
    if packing is not None:
        if mask is None:
            return attend_packed(query, key, value, packing, **options)
        mask = within_sequences(mask, query, key, packing)
    return attention(query, key, value, mask=mask, **options)


def _rows_first(out: Tensor) -> Tensor:
    # No copy: the output's memory order follows the query's, which a projection left like this.
    return out.transpose(1, 2).contiguous()


def _with_sink_per_row(results: tuple[Tensor, Tensor], sinks: Tensor) -> Tensor:
    """A `(batch, heads, rows, 1)` logit in the denominator leaves the keys this share."""
    out, lse = results
    if sinks.shape != (shape := (*lse.shape, 1)):
        raise RuntimeError(f"sinks must have shape {shape}, got {tuple(sinks.shape)}")
    return (out * torch.sigmoid(lse.unsqueeze(3) - sinks)).to(out.dtype)


def _split(
    mask: Tensor | None, query: Tensor, key: Tensor
) -> tuple[Tensor | None, Window | None, Tensor | None]:
    """The mask as the smallest tensor, the window and the offsets that together say the same."""
    if not isinstance(mask, WindowMask):
        return mask, None, None
    if torch.compiler.is_exporting():  # It would keep this input's padding as a constant.
        raise RuntimeError("a strict export needs a plain mask as its input: pass mask.clone()")
    fits = mask.offsets is None or query.shape[0] == 1
    if fits and mask.dense is None and mask.shape[2:] == (query.shape[2], key.shape[2]):
        return mask.padding, mask.window, mask.offsets
    return mask.plain(), None, None


def _add_bias(mask: Tensor | None, bias: Tensor, hidden: float) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, hidden) if mask.dtype == torch.bool else bias + mask
