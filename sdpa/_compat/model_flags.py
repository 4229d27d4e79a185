"""What the classes of transformers' models say about themselves in private attributes."""

_READERS_OF_IS_CAUSAL = ("_supports_sdpa", "_supports_flash_attn")


def is_eager_only(model: type) -> bool:
    """Whether transformers refuses the class every attention function that reads `is_causal`."""
    return not any(getattr(model, flag, True) for flag in _READERS_OF_IS_CAUSAL)
