"""Gives a pair of operators, which have kernels, all else that PyTorch asks of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from sdpa._compat.operators import Operator
from sdpa._core.options import FUNCTIONS
from sdpa._ops.autograd import autograd_kernel
from sdpa._ops.fakes import (
    fake_backward,
    fake_backward_tangent,
    fake_backward_with_slopes,
    fake_flex_backward,
    fake_forward,
    fake_tangent,
)
from sdpa._ops.flops import (
    backward_flops,
    backward_tangent_flops,
    forward_flops,
    register_flop_formulas,
    tangent_flops,
)
from sdpa._ops.pair import PAIRS, FlexOperatorPair, OperatorPair, OtherDerivatives
from sdpa._ops.refusal import refusing_kernel
from sdpa._ops.vmap import map_by_loop, map_forward

Kernel = Callable[..., Any]
Rules = tuple[Kernel, Kernel]  # An operator's fake kernel and FLOP formula.

_OTHER_RULES: dict[str, Rules] = {
    "backward_with_slopes": (fake_backward_with_slopes, backward_flops),
    "tangent": (fake_tangent, tangent_flops),
    "backward_tangent": (fake_backward_tangent, backward_tangent_flops),
}

# Registrations last as long as their library object.
_libraries: list[torch.library.Library] = []
KERNEL_OPERATORS: list[OperatorPair] = []


def register_kernel_operators(namespace: str, name: str, *others: str) -> OperatorPair:
    """Registers the fakes, derivative, batching rules and FLOP formulas of a backend's pair.

    `others` names the fields of `OtherDerivatives` that the backend has too.
    """
    pair, ops = OperatorPair(namespace, name), getattr(torch.ops, namespace)
    found = {other: getattr(ops, f"{name}_{other}").default for other in others}
    pair.others = OtherDerivatives(**found)
    rules = {
        pair.forward: (fake_forward, forward_flops),
        pair.backward: (fake_backward, backward_flops),
        **{operator: _OTHER_RULES[other] for other, operator in found.items()},
    }
    _register(pair, rules, map_forward)
    KERNEL_OPERATORS.append(pair)
    return pair


def register_flex_operators(namespace: str, name: str) -> FlexOperatorPair:
    """The same for the pair that takes functions."""
    pair, skipped = FlexOperatorPair(namespace, name), len(FUNCTIONS)
    rules = {
        pair.forward: (after(skipped, fake_forward), after(skipped, forward_flops)),
        pair.backward: (fake_flex_backward, after(skipped + 1, backward_flops)),
    }
    _register(pair, rules, map_by_loop)  # Folding samples would change the batch index.
    return pair


def after(count: int, function: Kernel) -> Kernel:
    """`function` of all but the first `count` arguments."""
    return lambda *inputs: function(*inputs[count:])


def _register(pair: OperatorPair, rules: Mapping[Operator, Rules], forward_map: Kernel) -> None:
    library = torch.library.Library(pair.forward.namespace, "FRAGMENT")
    _libraries.append(library)
    for operator, (fake, _) in rules.items():
        is_forward = operator is pair.forward
        torch.library.register_fake(operator, fake, lib=library)
        rule = partial(forward_map if is_forward else map_by_loop, operator)
        torch.library.register_vmap(operator, rule, lib=library)
        kernel = autograd_kernel(pair) if is_forward else refusing_kernel(operator)
        library.impl(operator, kernel, "Autograd")
    register_flop_formulas({operator: flops for operator, (_, flops) in rules.items()})
    PAIRS[pair.name] = pair
