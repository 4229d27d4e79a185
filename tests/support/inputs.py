"""Random inputs, masks and memory layouts."""

import math

import torch
from torch.nn.functional import pad

from tests.support.compare import F32, randn


def qkv(rows, keys, dim=16, dtype=F32, *, batch=1, heads=2, kv_heads=None, value_dim=None):
    kv_heads = heads if kv_heads is None else kv_heads
    return (
        randn(batch, heads, rows, dim, dtype=dtype),
        randn(batch, kv_heads, keys, dim, dtype=dtype),
        randn(batch, kv_heads, keys, dim if value_dim is None else value_dim, dtype=dtype),
    )


def band(rows, keys, left, right):
    """Row `i` sees keys `i - left` to `i + right`."""
    return torch.ones(rows, keys, dtype=torch.bool).triu(-left).tril(right)


# The ways in which callers say "hidden".
HIDINGS = ("bool", "-inf", "finfo.min")


def as_mask(visible, hiding, dtype=F32):
    if hiding == "bool":
        return visible
    fill = torch.finfo(dtype).min if hiding == "finfo.min" else float(hiding)
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, fill)


def _stored_swapped(tensor, first, second):
    return tensor.transpose(first, second).contiguous().transpose(first, second)


def _poison(tensor):
    return math.nan if tensor.is_floating_point() else True


def _gapped(tensor):
    return torch.stack([tensor, torch.full_like(tensor, _poison(tensor))], -1)[..., 0]


def _inset(tensor):
    return pad(tensor, (1, 2, 1, 1), value=_poison(tensor))[..., 1:-1, 1:-2]


# Each gives a 4-D tensor's values another place in memory. Gaps hold NaN, so a stray read shows.
LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "length_before_heads": lambda tensor: _stored_swapped(tensor, 1, 2),
    "length_first": lambda tensor: _stored_swapped(tensor, 0, 2),
    "column_major": lambda tensor: _stored_swapped(tensor, 2, 3),
    "gapped": _gapped,
    "inset": _inset,
}
