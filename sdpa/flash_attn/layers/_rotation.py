"""Rotary embeddings from given tables, in torch operations, so that every derivative follows."""

import torch
from torch import Tensor

from sdpa._api.flash_layout import DENSE, INTEGERS, PACKED, check_layout, unboxed
from sdpa._core.host import may_read
from sdpa._core.packing import places_of_tokens
from sdpa._core.problem import accumulation_dtype


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of columns by a right angle."""
    first, second = _halves(x, interleaved)
    return _joined(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates (..., length, heads, dim) by (..., length, rotary dim / 2) tables, row for row."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise RuntimeError(
            f"cos and sin must have at most {x.shape[-1] // 2} columns, got {cos.shape[-1]}"
        )
    first, second = _halves(x[..., :width], interleaved)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    turned = _joined(first * cos - second * sin, first * sin + second * cos, interleaved)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first columns of `x`, (batch, length, heads, dim), by each token's position.

    `cos` and `sin` are (positions, rotary dim / 2), and get no gradient. `interleaved` pairs
    neighbouring columns instead of the two halves. `seqlen_offsets` is the position of the first
    token, for all sequences or for each. With `cu_seqlens`, `x` is (total, heads, dim).
    """
    check_layout(DENSE if cu_seqlens is None else PACKED, x=x)
    check_layout(("positions", "rotary dim / 2"), cos=cos)
    check_layout(cos.shape, sin=sin)
    if not (isinstance(seqlen_offsets, Tensor) and seqlen_offsets.dim() == 1):
        seqlen_offsets = unboxed(seqlen_offsets)
    if cu_seqlens is None and isinstance(seqlen_offsets, INTEGERS):
        first, end = seqlen_offsets, seqlen_offsets + x.shape[1]
        _check_positions(first, end - 1, cos)
        cos, sin = cos[first:end], sin[first:end]
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        if x.is_cpu and may_read(positions, x) and positions.numel():
            _check_positions(int(positions.min()), int(positions.max()), cos)
        cos, sin = cos[positions], sin[positions]
    wide = accumulation_dtype(x.dtype)
    out = apply_rotary_emb_torch(x, cos.detach().to(wide), sin.detach().to(wide), interleaved)
    return _stored_in(x, out) if inplace else out.to(x.dtype)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and keys in place. The keys may have tables of their own.

    `qkv` is (batch, length, 3, heads, dim), or (batch, length, heads, dim) with `num_heads_q` heads
    of queries, then the keys' heads, then as many of values.
    """
    if qkv.dim() == 4:
        num_heads_q, heads = unboxed(num_heads_q), qkv.shape[2]
        if num_heads_q is None or not 0 <= num_heads_q <= heads or (heads - num_heads_q) % 2:
            raise RuntimeError(
                f"num_heads_q must leave an even number of qkv's {heads} heads, got {num_heads_q}"
            )
        q, k, v = qkv.tensor_split([num_heads_q, (heads + num_heads_q) // 2], 2)
    else:
        check_layout(("batch", "length", 3, "heads", "dim"), qkv=qkv)
        q, k, v = qkv.unbind(2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, False, seqlen_offsets)
    return _stored_in(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of `kv`, (batch, length, 2, heads, dim), in place."""
    check_layout(("batch", "length", 2, "heads", "dim"), kv=kv)
    k, v = kv.unbind(2)
    k = apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets)
    return _stored_in(kv, torch.stack([k, v], 2))


def _halves(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """The first column of each pair, and the second."""
    pairs = x.shape[-1] // 2
    if interleaved:
        return x.unflatten(-1, (pairs, 2)).unbind(-1)
    return x.unflatten(-1, (2, pairs)).unbind(-2)


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's. One that no sequence owns is at position 0."""
    if cu_seqlens is not None:
        check_layout(("sequences + 1",), cu_seqlens=cu_seqlens)
    if not isinstance(offsets, INTEGERS):
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        check_layout((sequences,), seqlen_offsets=offsets)
    if cu_seqlens is None:
        assert isinstance(offsets, Tensor)
        return offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    sequence, position, is_owned = places_of_tokens(cu_seqlens, x.shape[0])
    first = offsets[sequence] if isinstance(offsets, Tensor) else offsets
    return torch.where(is_owned, first + position, 0)


def _check_positions(first: int, last: int, cos: Tensor) -> None:
    if first < 0 or last >= cos.shape[0]:
        raise RuntimeError(
            f"cos and sin have positions 0 to {cos.shape[0] - 1}, but x is at {first} to {last}"
        )


def _stored_in(x: Tensor, out: Tensor) -> Tensor:
    """As in flash-attn, autograd is not told, so `x` may be a leaf, or a view made by `unbind`."""
    if not out.requires_grad:
        return x.copy_(out)
    x.data.copy_(out.detach())
    return out.to(x.dtype)
