"""Score and mask functions, applied by plain PyTorch, and the comparison with that."""

import math

import torch

from sdpa._core.function_formula import GatheringMode
from tests.support.compare import F32, assert_close, leaf, randn

FLEX_FORWARD, FLEX_BACKWARD = "sdpa::flex_forward", "sdpa::flex_backward"


def causal(b, h, i, j):
    return i >= j


def learned(*shape, dtype=F32):
    return leaf(randn(*shape, dtype=dtype))


def inputs(rows=20, keys=None, *, batch=2, heads=2, key_heads=None, dim=8, dtype=F32):
    key_shape = batch, key_heads or heads, rows if keys is None else keys, dim
    return [learned(*shape, dtype=dtype) for shape in ((batch, heads, rows, dim), *[key_shape] * 2)]


def on_each_score(function, shape, *scores):
    """As PyTorch's uncompiled FlexAttention maps a function."""
    for axis in (3, 2, 1, 0):
        own = [0 if each == axis else None for each in range(4)]
        function = torch.vmap(function, (*[0] * len(scores), *own))
    with GatheringMode():  # PyTorch's own has no gradient for a row of a tensor.
        return function(*scores, *[torch.arange(size) for size in shape])


def exact_scores(query, key, score_mod=None, mask_mod=None):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.double() @ key.double().mT / math.sqrt(query.shape[3])
    if score_mod is not None:
        scores = on_each_score(score_mod, scores.shape, scores).double()
    if mask_mod is not None:
        scores = scores.masked_fill(~on_each_score(mask_mod, scores.shape), -math.inf)
    return scores


def weighted(scores, value):
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return weights @ value.double().repeat_interleave(scores.shape[1] // value.shape[1], 1)


def exact(query, key, value, score_mod=None, mask_mod=None):
    return weighted(exact_scores(query, key, score_mod, mask_mod), value)


def assert_alike(got, want, leaves, dtype=None):
    """The two results agree, and so do their gradients."""
    dtype = dtype or got.dtype
    assert_close(got, want, dtype)
    upstream = randn(*got.shape, dtype=got.dtype)
    grads, wanted = (
        torch.autograd.grad(out, leaves, upstream.to(out.dtype), materialize_grads=True)
        for out in (got, want)
    )
    for at, pair in enumerate(zip(grads, wanted, strict=True)):
        assert_close(*pair, dtype, f"gradient {at}")
