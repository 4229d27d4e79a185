"""Attention in float64, straight from the formula. It shares no code with the library."""

import math

import numpy as np
import torch

WORD = np.uint64(0xFFFFFFFF)
WORD_BITS = np.uint64(32)
PHILOX_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
PHILOX_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)


def philox(counter, key, rounds=7):
    """Philox-4x32 (Salmon et al., 2011) on four counter words and two key words, as arrays."""
    c0, c1, c2, c3 = np.broadcast_arrays(*(np.asarray(c, np.uint64) & WORD for c in counter))
    k0, k1 = (np.uint64(k) & WORD for k in key)
    for _ in range(rounds):
        p0, p1 = PHILOX_MULTIPLIERS[0] * c0, PHILOX_MULTIPLIERS[1] * c2
        c0, c1, c2, c3 = (
            (p1 >> WORD_BITS) ^ c1 ^ k0,
            p1 & WORD,
            (p0 >> WORD_BITS) ^ c3 ^ k1,
            p0 & WORD,
        )
        k0, k1 = (k0 + PHILOX_KEY_STEPS[0]) & WORD, (k1 + PHILOX_KEY_STEPS[1]) & WORD
    return c0, c1, c2, c3


def dropout_keep(seed, shape, dropout_p, offsets=(0, 0, 0, 0)):
    """Which weights of a (batch, heads, rows, keys) problem survive, as docs/ops.md defines it."""
    seed = int(seed) % 2**64
    axes = [np.arange(n, dtype=np.int64) + first for n, first in zip(shape, offsets, strict=True)]
    sequence, head, row, key = np.ix_(*axes)
    words = np.stack(philox((key // 8, row, head, sequence), (seed % 2**32, seed >> 32)))
    word = np.take_along_axis(words, (key % 8 // 2)[None], axis=0)[0].astype(np.int64)
    bits = (word >> (16 * (key % 2))) & 0xFFFF
    return torch.from_numpy(bits >= math.floor(dropout_p * 65536 + 0.5))


def _widen(tensor):
    return tensor.to("cpu", torch.float64)


def _repeat_heads(tensor, heads):
    if tensor.dim() < 3 or tensor.size(-3) in (0, 1) or heads <= tensor.size(-3):
        return tensor
    return tensor.repeat_interleave(heads // tensor.size(-3), -3)


def attention(
    query,
    key,
    value,
    *,
    mask=None,
    causal=False,
    window=None,
    align="bottom_right",
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout_p=0.0,
    return_lse=False,
    keep=None,
    diagonal=0,
):
    """`sdpa.attention`, differentiable, on the CPU.

    Dropout needs `keep`, the weights that survive. `diagonal` shifts the rows' positions.
    """
    heads = query.size(-3) if query.dim() > 2 else 1
    query = _widen(query)
    key, value = (_repeat_heads(_widen(t), heads) for t in (key, value))
    rows, keys = query.size(-2), key.size(-2)
    shift = diagonal + {"bottom_right": keys - rows, "top_left": 0}[align]
    ahead = torch.arange(keys) - (torch.arange(rows)[:, None] + shift)

    if scale is None:
        scale = 1 / math.sqrt(max(query.size(-1), 1))
    scores = query @ key.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - _widen(alibi_slopes)[..., None, None] * ahead.abs()

    visible = torch.ones(rows, keys, dtype=torch.bool)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask.cpu()
    elif mask is not None:
        scores = scores + _widen(mask)
    left, right = window or (None, None)
    if causal:
        visible = visible & (ahead <= 0)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    scores = torch.where(visible, scores, -math.inf)

    # A sink is one more column, which has no value. Without sinks that column is hidden.
    sink = torch.tensor(-math.inf).double() if sinks is None else _widen(sinks)[:, None, None]
    logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., :-1]
    if dropout_p:
        weights = weights * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    out = weights @ value
    if not return_lse:
        return out

    # The gradient of torch.logsumexp is exp(logits - lse), which is wrong for rows at finfo.min.
    peak = logits.detach().amax(-1, keepdim=True)
    lse = peak + (logits - peak).exp().sum(-1, keepdim=True).log()
    return out, lse.masked_fill(empty, -math.inf)[..., 0].expand(out.shape[:-1])


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, is_causal=False, *, scale=None, enable_gqa=False
):
    """The same with PyTorch's signature, whose causal diagonal starts at the top left."""
    return attention(
        query, key, value, mask=attn_mask, causal=is_causal, align="top_left", scale=scale
    )
