"""Hypothesis strategies for whole attention problems.

They draw short descriptions, so that a failure prints as something one can read and rebuild.
"""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.support.compare import F32, accumulation_dtype, randn
from tests.support.conformance.checks import QKV
from tests.support.inputs import HIDINGS, LAYOUTS, as_mask, band

TILE_EDGES = [edge + step for edge in (8, 16, 32, 64, 96, 128, 192, 256) for step in (-1, 0, 1)]
layouts = st.sampled_from(list(LAYOUTS))
dims = st.integers(1, 40) | st.sampled_from([16, 32, 48, 64, 72, 80, 96, 128, 130])


def lengths(limit):
    return st.sampled_from([n for n in TILE_EDGES if n <= limit]) | st.integers(1, limit)


def optional(strategy):
    return st.none() | strategy


def _cells(shape):
    """Cells of 32 rows by 16 keys, each hidden, mixed or visible."""
    *leading, rows, keys = shape
    density = torch.randint(-1, 3, (*leading, rows // 32 + 1, keys // 16 + 1)) / 2
    density = density.repeat_interleave(32, -2).repeat_interleave(16, -1)[..., :rows, :keys]
    return torch.rand(shape) < density


def _padding(shape):
    ends = torch.randint(shape[-1] + 1, (*shape[:2], 1, 1))
    return (torch.arange(shape[-1]) < ends).expand(shape)


PATTERNS = {
    "everything": lambda shape: torch.ones(shape, dtype=torch.bool),
    "scattered": lambda shape: torch.rand(shape) < 0.7,
    "cells": _cells,
    "right_padding": _padding,
    "left_padding": lambda shape: ~_padding(shape),
    "band": lambda shape: band(*shape[2:], 40, 0).expand(shape),
}


@dataclass(frozen=True)
class Mask:
    pattern: str
    hiding: str
    broadcast: tuple[bool, ...]
    layout: str
    float32: bool
    bias: bool

    def build(self, full_shape, dtype):
        shape = [1 if one else size for one, size in zip(self.broadcast, full_shape, strict=True)]
        dtype = F32 if self.float32 else dtype
        mask = as_mask(PATTERNS[self.pattern](shape), self.hiding, dtype)
        if self.bias and mask.is_floating_point():
            mask = mask + randn(*shape, dtype=dtype)
        return LAYOUTS[self.layout](mask)


masks = st.builds(
    Mask,
    pattern=st.sampled_from(list(PATTERNS)),
    hiding=st.sampled_from(HIDINGS),
    broadcast=st.tuples(*[st.booleans()] * 2, *[st.sampled_from([False, False, False, True])] * 2),
    layout=layouts,
    float32=st.booleans(),
    bias=st.booleans(),
)


@dataclass(frozen=True)
class Problem:
    seed: int
    dtype: torch.dtype
    batch: int
    heads: tuple[int, int, int]  # Of the query, the key and the value.
    rows: int
    keys: int
    dim: int
    value_dim: int
    layouts: tuple[str, ...]  # Of the query, the key, the value and the output's gradient.
    mask: Mask | None
    alibi: str | None
    sinks: bool
    options: dict

    def arguments(self):
        """Keyword arguments for `check`."""
        torch.manual_seed(self.seed)
        heads, key_heads, value_heads = self.heads
        shapes = {
            "query": (heads, self.rows, self.dim),
            "key": (key_heads, self.keys, self.dim),
            "value": (value_heads, self.keys, self.value_dim),
            "grad_out": (heads, self.rows, self.value_dim),
        }
        arguments = {
            name: LAYOUTS[layout](randn(self.batch, *shape, dtype=self.dtype))
            for (name, shape), layout in zip(shapes.items(), self.layouts, strict=True)
        }
        wrt, wide = list(QKV), accumulation_dtype(self.dtype)
        if self.mask:
            mask = self.mask.build((self.batch, heads, self.rows, self.keys), self.dtype)
            arguments["mask"] = mask
            # A mask that is constant along the keys cancels in softmax, and what is left of its
            # gradient is rounding noise. test_masks.py checks that gradient through the LSE.
            if self.mask.bias and mask.is_floating_point() and mask.size(-1) > 1:
                wrt.append("mask")
        if self.alibi:
            shape = (self.batch, heads) if self.alibi == "per_sequence" else (heads,)
            arguments["alibi_slopes"] = torch.rand(shape, dtype=wide) / 4
        if self.sinks:
            arguments["sinks"] = randn(heads, dtype=wide) + 1
            wrt.append("sinks")
        return arguments | self.options | {"wrt": wrt}


PYTORCH_OPTIONS = {
    "causal": st.booleans(),
    "scale": optional(st.sampled_from([0.05, 0.25, -0.2, 0.0])),
    "dropout_p": st.sampled_from([0.0, 0.0, 0.1, 0.5]),
}
reaches = optional(st.integers(0, 140))
ALL_OPTIONS = PYTORCH_OPTIONS | {
    "window": optional(st.tuples(reaches, reaches)),
    "align": st.sampled_from(["bottom_right", "top_left"]),
    "softcap": optional(st.sampled_from([1.0, 30.0])),
    "return_lse": st.booleans(),
}


@st.composite
def problems(draw, backend, *, rows=None, keys=None, drop_in=False):
    """Problems in `backend`'s dtypes and sizes; with `drop_in`, only PyTorch's options."""
    heads = draw(st.sampled_from([1, 2, 3, 4, 6]))
    divisors = st.sampled_from([n for n in range(1, heads + 1) if heads % n == 0])
    key_heads, dim = draw(divisors), draw(dims)
    return Problem(
        seed=draw(st.integers(0, 2**16)),
        dtype=draw(st.sampled_from(backend.dtypes)),
        batch=draw(st.integers(1, 2)),
        heads=(heads, key_heads, draw(st.just(key_heads) | divisors)),
        rows=draw(lengths(backend.max_length) if rows is None else rows),
        keys=draw(lengths(backend.max_length) if keys is None else keys),
        dim=dim,
        value_dim=draw(st.just(dim) | dims),
        layouts=draw(st.tuples(*[layouts] * 4)),
        mask=draw(optional(masks)),
        alibi=None if drop_in else draw(optional(st.sampled_from(["per_head", "per_sequence"]))),
        sinks=not drop_in and draw(st.booleans()),
        options=draw(st.fixed_dictionaries(PYTORCH_OPTIONS if drop_in else ALL_OPTIONS)),
    )
