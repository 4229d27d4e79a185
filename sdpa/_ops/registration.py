"""Gives a pair of operators, which have kernels, all else that PyTorch asks of them."""

from functools import partial

import torch

from sdpa._ops.autograd import autograd_kernel
from sdpa._ops.fakes import fake_backward, fake_forward
from sdpa._ops.flops import backward_flops, forward_flops, register_flop_formulas
from sdpa._ops.pair import OperatorPair
from sdpa._ops.vmap import map_by_loop, map_forward

# Registrations last as long as their library object.
_libraries: list[torch.library.Library] = []
KERNEL_OPERATORS: list[OperatorPair] = []


def register_kernel_operators(namespace: str, name: str) -> OperatorPair:
    """Registers the fakes, derivative, batching rules and FLOP formulas of a backend's pair."""
    pair = OperatorPair(namespace, name)
    forward, backward = pair.forward, pair.backward
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    torch.library.register_fake(forward, fake_forward, lib=library)
    torch.library.register_fake(backward, fake_backward, lib=library)
    torch.library.register_vmap(forward, partial(map_forward, forward), lib=library)
    torch.library.register_vmap(backward, partial(map_by_loop, backward), lib=library)
    library.impl(forward, autograd_kernel(pair), "Autograd")
    register_flop_formulas({forward: forward_flops, backward: backward_flops})
    KERNEL_OPERATORS.append(pair)
    return pair
