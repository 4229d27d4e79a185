"""The functions of flash-attn 2.8, with its argument order, layouts and meaning.

Replace `from flash_attn import ...` with `from sdpa.flash_attn import ...`. Causal masks, windows
and ALiBi are aligned to the bottom right. docs/flash-attn.md lists the few deliberate differences.
"""

from sdpa.flash_attn._functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from sdpa.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
