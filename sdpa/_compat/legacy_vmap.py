"""The vmap behind `is_grads_batched`, which cannot loop over an operator that takes a list."""

from collections.abc import Sequence

from torch import Tensor

from sdpa._compat.probes import Feature, optional

is_legacy_batched = optional("torch:_C._functorch.is_legacy_batchedtensor", lambda tensor: False)

_BATCHED_GRADIENTS = Feature("is_grads_batched")
_unbatch = _BATCHED_GRADIENTS.needs("torch:_remove_batch_dim")
batch_at_level = _BATCHED_GRADIENTS.needs("torch:_add_batch_dim")
_LEVELS = 64


def unbatch_innermost(tensors: Sequence[Tensor]) -> tuple[int, list[Tensor | None]]:
    """A level, and each tensor with its samples at that level first, or None if it has none."""
    for level in reversed(range(_LEVELS)):
        # A tensor that lacks the level is expanded to this number of samples.
        samples = [_unbatch(each, level, 0, 0) for each in tensors]
        if any(len(each) for each in samples):
            return level, [each if len(each) else None for each in samples]
    raise RuntimeError("is_grads_batched needs at least one gradient in its batch, got none")
