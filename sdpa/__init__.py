"""Fused attention kernels for PyTorch."""

from sdpa import flash_attn
from sdpa._activate import activate, deactivate
from sdpa._api import attention, explain, scaled_dot_product_attention
from sdpa._dispatch import backend
from sdpa._merge import merge

__all__ = [
    "activate",
    "attention",
    "backend",
    "deactivate",
    "explain",
    "flash_attn",
    "merge",
    "scaled_dot_product_attention",
]
