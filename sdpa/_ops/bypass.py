"""Tells when a kernel may be called without its operator, which takes longer than a launch."""

from types import NoneType

import torch
from torch import Tensor

from sdpa._compat.modes import is_watched
from sdpa._core.problem import Problem
from sdpa._ops.checks import bytes_needed

_PLAIN_TYPES = {NoneType, bool, int, float}


def may_bypass_operator(problem: Problem) -> bool:
    """Whether autograd and PyTorch's dispatcher would pass a checked problem on as it is."""
    if is_watched(problem.query) or problem.functions is not None or problem.dropout_p:
        return False
    for argument in problem.arguments():
        if type(argument) not in _PLAIN_TYPES and not _is_plain_tensor(argument):
            return False
    return True


def _is_plain_tensor(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.is_neg():
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return False
    try:  # Its storage may have been freed, and a transform's wrapper has none.
        return tensor.data_ptr() != 0 and bytes_needed(tensor) <= tensor.untyped_storage().nbytes()
    except RuntimeError:
        return False
