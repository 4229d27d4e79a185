"""The vmap behind `is_grads_batched`, which cannot loop over an operator that takes a list."""

from sdpa._compat.probes import optional

is_legacy_batched = optional("torch:_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
