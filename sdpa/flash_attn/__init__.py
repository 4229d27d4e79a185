"""The functions of flash-attn 2.8, with its argument order, layouts and meaning.

Replace `from flash_attn import ...` with `from sdpa.flash_attn import ...`, or call
`install_alias()` first. Causal masks, windows and ALiBi are aligned to the bottom right.
docs/flash-attn.md lists the few deliberate differences.
"""

from sdpa.flash_attn import bert_padding as bert_padding
from sdpa.flash_attn import flash_attn_interface as flash_attn_interface
from sdpa.flash_attn import layers as layers
from sdpa.flash_attn._alias import install_alias
from sdpa.flash_attn._functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from sdpa.flash_attn._kvcache import flash_attn_with_kvcache

# The release whose interface this is. Programs choose their arguments by it.
__version__ = "2.8.3"

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install_alias",
]
