"""Calls that come with `cu_seq_lens_q` and `cu_seq_lens_k`: sequences packed into one row."""

from typing import Any

import torch
from torch import Tensor

from sdpa._api.dense import Window, attention_problem
from sdpa._dispatch.plan import attend


def offsets_of(query: Tensor, others: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    rows, keys = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    if not (isinstance(rows, Tensor) and isinstance(keys, Tensor)) or query.shape[0] != 1:
        return None
    return rows.to(query.device, torch.int32), keys.to(query.device, torch.int32)


def window_of_batched_requests(module: torch.nn.Module, others: dict[str, Any]) -> Window | None:
    """In continuous batching, the window that says all that the mask does, if it is known."""
    if "read_index" not in others:
        return None
    if (size := others.get("sliding_window")) is not None:
        return size - 1, 0
    config, layer = getattr(module, "config", None), getattr(module, "layer_idx", None)
    if (kinds := getattr(config, "layer_types", None)) and layer is not None:
        return (None, 0) if kinds[layer] == "full_attention" else None
    return None if config is None or getattr(config, "sliding_window", None) else (None, 0)


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Tensor, Tensor], **options: Any
) -> Tensor:
    problem = attention_problem(query, key, value, **options)
    problem.cu_seqlens_q, problem.cu_seqlens_k = offsets
    return attend(problem)[0]


def within_sequences(
    mask: Tensor, query: Tensor, key: Tensor, offsets: tuple[Tensor, Tensor]
) -> Tensor:
    """`mask`, hiding all other sequences' keys too."""
    rows, keys = (
        torch.bucketize(torch.arange(each.shape[2], device=each.device), starts, right=True)
        for each, starts in zip((query, key), offsets, strict=True)
    )
    same = rows[:, None] == keys
    return mask & same if mask.dtype == torch.bool else mask.masked_fill(~same, -torch.inf)
