"""Where packed tokens belong, found without reading the offsets on the host."""

from typing import NamedTuple

import torch
from torch import Tensor


class Places(NamedTuple):
    """For each token. One before the first offset or past the last is not owned."""

    sequence: Tensor
    position: Tensor  # Within its sequence.
    is_owned: Tensor


def places_of_tokens(offsets: Tensor, total: int) -> Places:
    """Sequence `s` owns tokens `offsets[s]` up to `offsets[s + 1]`, of `total`."""
    offsets, tokens = offsets.long(), torch.arange(total, device=offsets.device)
    borders = offsets[1:-1].clamp(min=0).clamp(max=total)
    crossings = offsets.new_zeros(total + 1).scatter_add(0, borders, torch.ones_like(borders))
    sequence = crossings[:total].cumsum(0)
    is_owned = (offsets[0] <= tokens) & (tokens < offsets[-1])
    return Places(sequence, tokens - offsets[sequence], is_owned)
