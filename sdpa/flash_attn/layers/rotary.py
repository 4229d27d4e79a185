"""flash-attn's rotary position embedding: the module, and the functions that it applies."""

from typing import Any

import torch
from torch import Tensor

from sdpa._api.flash_layout import INTEGERS, unboxed
from sdpa.flash_attn.layers._rotation import (
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    apply_rotary_emb_torch,
    rotate_half,
)

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

apply_rotary_emb_func = apply_rotary_emb


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` columns of queries and keys, in place, and keeps the tables.

    Pair `i` turns by `base ** (-2 * i / dim)` for each position. With `scale_base` it is also
    scaled, as in XPos. Positions are always float32, whatever `pos_idx_in_fp32` says.

    Models subclass this and use its private members, so those have flash-attn's names.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns `qkv`, laid out as for `apply_rotary_emb_qkv_`. With `kv`, that is the query.

        `seqlen_offset` is the first token's position. If it is a tensor, with one for each
        sequence, `max_seqlen` says how many positions the tables need.
        """
        if not isinstance(seqlen_offset, Tensor) or seqlen_offset.dim() == 0:
            seqlen_offset = unboxed(seqlen_offset)
        if max_seqlen is None and isinstance(seqlen_offset, INTEGERS):
            max_seqlen = seqlen_offset + max(qkv.shape[1], 0 if kv is None else kv.shape[1])
        if max_seqlen is not None:
            self._update_cos_sin_cache(unboxed(max_seqlen), qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise RuntimeError("max_seqlen must be given with a tensor as seqlen_offset, got None")

        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            )
        kv = apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
        return apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset), kv

    def _fractions(self, device: Any) -> Tensor:
        """How far along the rotary dim each pair is."""
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        is_alike = old is not None and old.device == device and old.dtype == dtype
        if is_alike and seqlen <= self._seq_len_cached:
            return
        # Made so, the tables serve training after inference, and a 16-bit model loses no angle.
        with torch.inference_mode(False), torch.no_grad():
            is_exact = self.inv_freq.dtype == torch.float32
            speeds = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=speeds.device, dtype=torch.float32)[:, None]
            angles = positions * speeds
            tables = torch.stack([angles.cos(), angles.sin()])
            if self.scale is not None and self.scale_base is not None:
                decay = self.scale.to(speeds) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype=dtype)
                tables = tables * decay
            self._cos_cached, self._sin_cached = tables.to(dtype=dtype)
        self._seq_len_cached = seqlen
