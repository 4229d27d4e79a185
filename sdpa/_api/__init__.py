"""The dense entry points, and the layouts that flash-attn and PyTorch share."""
