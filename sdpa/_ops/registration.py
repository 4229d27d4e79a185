"""Gives a pair of operators, which have kernels, all else that PyTorch asks of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from sdpa._core.options import FUNCTIONS
from sdpa._ops.autograd import autograd_kernel
from sdpa._ops.fakes import fake_backward, fake_flex_backward, fake_forward
from sdpa._ops.flops import backward_flops, forward_flops, register_flop_formulas
from sdpa._ops.pair import FlexOperatorPair, OperatorPair
from sdpa._ops.vmap import map_by_loop, map_forward

Kernel = Callable[..., Any]

# Registrations last as long as their library object.
_libraries: list[torch.library.Library] = []
KERNEL_OPERATORS: list[OperatorPair] = []


def register_kernel_operators(namespace: str, name: str) -> OperatorPair:
    """Registers the fakes, derivative, batching rules and FLOP formulas of a backend's pair."""
    pair = OperatorPair(namespace, name)
    _register(pair, (fake_forward, fake_backward), map_forward, (forward_flops, backward_flops))
    KERNEL_OPERATORS.append(pair)
    return pair


def register_flex_operators(namespace: str, name: str) -> FlexOperatorPair:
    """The same for the pair that takes functions."""
    pair, skipped = FlexOperatorPair(namespace, name), len(FUNCTIONS)
    fakes = after(skipped, fake_forward), fake_flex_backward
    flops = after(skipped, forward_flops), after(skipped + 1, backward_flops)
    _register(pair, fakes, map_by_loop, flops)  # Folding samples would change the batch index.
    return pair


def after(count: int, function: Kernel) -> Kernel:
    """`function` of all but the first `count` arguments."""
    return lambda *inputs: function(*inputs[count:])


def _register(
    pair: OperatorPair, fakes: Sequence[Kernel], forward_map: Kernel, flops: Sequence[Kernel]
) -> None:
    operators = pair.forward, pair.backward
    library = torch.library.Library(pair.forward.namespace, "FRAGMENT")
    _libraries.append(library)
    for operator, fake, rule in zip(operators, fakes, (forward_map, map_by_loop), strict=True):
        torch.library.register_fake(operator, fake, lib=library)
        torch.library.register_vmap(operator, partial(rule, operator), lib=library)
    library.impl(pair.forward, autograd_kernel(pair), "Autograd")
    register_flop_formulas(dict(zip(operators, flops, strict=True)))
