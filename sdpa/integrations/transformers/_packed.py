"""Calls that come with `cu_seq_lens_q` and `cu_seq_lens_k`: sequences packed into one row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa._api.dense import Window, attention_problem
from sdpa._dispatch.plan import attend


class Packing(NamedTuple):
    """Where each sequence's rows and keys start and end, and upper bounds on their numbers."""

    rows: Tensor
    keys: Tensor
    max_rows: int = 0  # Unknown.
    max_keys: int = 0


def packing_of(query: Tensor, key: Tensor, others: dict[str, Any], causal: bool) -> Packing | None:
    rows, keys = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    if not (isinstance(rows, Tensor) and isinstance(keys, Tensor)):
        return None
    if query.shape[0] != 1 or key.shape[0] != 1:
        return None
    rows, keys = rows.to(query.device, torch.int32), keys.to(query.device, torch.int32)
    if _batches_requests(others):
        return Packing(rows, keys, others.get("max_length_q", 0), others.get("max_length_k", 0))
    # A model hands its text's offsets to every layer, its image encoder's too. Offsets that do not
    # fit the layer become one sequence. The device decides that, so that nothing waits for it.
    row_count, key_count = query.shape[2], key.shape[2]
    if causal and row_count == key_count:  # Padding may follow the last sequence.
        fit = (rows[-1] == keys[-1]) & (rows[-1] <= row_count)
    elif causal and row_count < key_count:  # A static cache's unused slots may follow the keys.
        fit = (rows[-1] == row_count) & ((keys[-1] == key_count) | (keys[-1] == row_count))
    else:
        fit = (rows[-1] == row_count) & (keys[-1] == key_count)
    return Packing(
        pad(rows * fit, (0, 1), value=row_count), pad(keys * fit, (0, 1), value=key_count)
    )


def split_further(packing: Packing | None, offsets: Tensor) -> Packing:
    """Also ends a sequence at each of `offsets`. A repeated offset makes an empty sequence."""
    if packing is None:
        return Packing(offsets, offsets)
    rows, keys = (torch.cat([each, offsets]).sort().values for each in packing[:2])
    return Packing(rows, keys)


def _batches_requests(others: dict[str, Any]) -> bool:
    return "read_index" in others


def window_of_batched_requests(
    module: torch.nn.Module, mask: Tensor | None, others: dict[str, Any]
) -> Window | None:
    """In continuous batching, the window that says all that the mask does, if it is known."""
    if not _batches_requests(others):
        return None
    if mask is not None and (mask.dtype == torch.bool or mask.shape[1] != 1):
        return None  # The layer has made a mask of its own.
    if (size := others.get("sliding_window")) is not None:
        return size - 1, 0
    config, layer = getattr(module, "config", None), getattr(module, "layer_idx", None)
    if (kinds := getattr(config, "layer_types", None)) and layer is not None:
        return (None, 0) if kinds[layer] == "full_attention" else None
    return None if config is None or getattr(config, "sliding_window", None) else (None, 0)


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, **options: Any
) -> Any:
    """`attention` within each sequence."""
    problem = attention_problem(query, key, value, **options)
    problem.cu_seqlens_q, problem.cu_seqlens_k, problem.max_rows, problem.max_keys = packing
    out, lse = attend(problem)
    return out if lse is None else (out, lse)


def within_sequences(mask: Tensor, query: Tensor, key: Tensor, packing: Packing) -> Tensor:
    """`mask`, hiding all other sequences' keys too."""
    rows, keys = (
        torch.bucketize(torch.arange(each.shape[2], device=each.device), starts, right=True)
        for each, starts in ((query, packing.rows), (key, packing.keys))
    )
    same = rows[:, None] == keys
    return mask & same if mask.dtype == torch.bool else mask.masked_fill(~same, -torch.inf)
