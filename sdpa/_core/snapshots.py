"""Keeps a tensor's present values for backward, whatever the program then does to the tensor."""

import threading

import torch
from torch import Tensor

from sdpa._compat.autograd import lazy_clone
from sdpa._compat.modes import may_be_transformed
from sdpa._core.broadcasts import convert

# A write copies the whole storage. This allows for a slice of a fused projection, not of a cache.
_LARGEST_STORAGE_FACTOR = 4


def snapshot(tensor: Tensor) -> Tensor:
    """A differentiable copy that autograd can save, even of a tensor from inference mode."""
    if lazy_clone is not None and not torch.compiler.is_compiling() and _may_move(tensor):
        try:
            return lazy_clone(tensor)
        except RuntimeError:
            pass  # Its memory is borrowed, as shared memory is.
    return convert(tensor, Tensor.clone)


def _may_move(tensor: Tensor) -> bool:
    """After a lazy clone, the side that is written first moves to new memory, and unlocked.

    That would strand a NumPy array, a CUDA graph, or another thread that is reading the tensor.
    """
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    if may_be_transformed() or threading.active_count() > 1:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() <= _LARGEST_STORAGE_FACTOR * tensor.nbytes
