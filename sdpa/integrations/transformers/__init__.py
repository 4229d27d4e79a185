"""Attention and a KV cache for Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from sdpa.integrations.transformers._architectures import NAME, prepare_models_as_they_load
from sdpa.integrations.transformers._attention import default_attention, fused_attention
from sdpa.integrations.transformers._cache import GrowingCache
from sdpa.integrations.transformers._masks import make_mask

__all__ = ["GrowingCache", "register"]


def register(as_default: bool = False) -> None:
    """Lets models load with `attn_implementation="fused_attention"`.

    With `as_default`, ours also becomes the function behind transformers' default name, "sdpa".
    """
    if as_default:
        AttentionInterface.register("sdpa", default_attention)
    AttentionInterface.register(NAME, fused_attention)
    AttentionMaskInterface.register(NAME, make_mask)  # Without it, padding is silently ignored.
    prepare_models_as_they_load()
