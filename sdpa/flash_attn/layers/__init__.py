"""Of flash-attn's layers, the rotary embedding."""

from sdpa.flash_attn.layers import rotary as rotary
