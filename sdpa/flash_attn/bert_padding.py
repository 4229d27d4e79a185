"""Between padded batches and the packed tokens that the varlen functions take."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa._api.flash_layout import check_layout


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`input[indices]`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, with `values` at `indices` and zeros elsewhere."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: (total, ...) becomes (batch, seqlen, ...), padded with zeros."""
    check_layout((hidden_states.shape[0],), indices=indices)
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (batch, seqlen, ...) that either (batch, seqlen) mask marks.

    Returns the tokens, their indices in the flattened batch, `cu_seqlens`, `max_seqlen`, and the
    number of tokens that `attention_mask` marks in each sequence.
    """
    check_layout(hidden_states.shape[:2], attention_mask=attention_mask)
    kept = used = attention_mask.bool()
    if unused_mask is not None:
        check_layout(hidden_states.shape[:2], unused_mask=unused_mask)
        kept = used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input` without its last result, where a batch entry holds several sequences.

    A row of `attention_mask_in_length` lists their lengths, and is filled up with zeros.
    """
    lengths = attention_mask_in_length
    check_layout(hidden_states.shape[:2], attention_mask_in_length=lengths)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _pack(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    lengths = pad(lengths, (1, 0))
    longest: Any = lengths.max().item()
    tokens = index_first_axis(padded.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), longest


def __getattr__(name: str) -> Any:
    """flash-attn's module happens to hold these two, and programs import them from it."""
    if name in ("rearrange", "repeat"):
        return getattr(import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
