"""The dense entry points, and the layouts that flash-attn and PyTorch share."""

# Pickles, such as those of torch.fx graphs, name these functions by this package.
from sdpa._api.dense import attention
from sdpa._api.drop_in import scaled_dot_product_attention

__all__ = ["attention", "scaled_dot_product_attention"]
