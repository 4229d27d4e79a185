"""Carries a Python function through Dynamo's graph, to be called when that graph is run.

Dynamo turns the function into a subgraph, and whatever it captures into operands. It would pass
the subgraph's result along. We pass the subgraph itself, so that the code which takes it runs as
plain Python on the tensors of AOTAutograd or of export.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdpa._compat.compiler import Function, never_compiled
from sdpa._compat.import_hooks import when_imported
from sdpa._compat.probes import Feature

LIFTING = Feature("compiling a score_mod or a mask_mod")
_wrap: Any = None
_with_side_effects: Any = None

# What stands for a function in a graph: its result or its subgraph, and its stand-in arguments.
Lifted = tuple[Any, Sequence[Tensor]]


class _Subgraph:
    def __init__(self, module: Any, operands: Sequence[Any], output: int) -> None:
        self.module, self.operands, self.output = module, operands, output


def lift(
    function: Callable[..., Any], arguments: Sequence[Tensor], mode: type[TorchFunctionMode]
) -> Lifted:
    """For Dynamo to trace. It sees `function` called on `arguments` under `mode`."""

    def body(*arguments: Tensor) -> Tensor:
        copies = [each.clone() for each in arguments]  # A subgraph must not change its inputs.
        with mode():
            result = function(*copies)
        if isinstance(result, Tensor):
            return result.clone()
        return torch.tensor(result, device=arguments[0].device)

    # Entering a mode counts as a side effect.
    return _wrap(_defer, lambda *given: _with_side_effects(body, *given), *arguments), arguments


def restored(lifted: Lifted | Callable[..., Any] | None) -> Any:
    """The function again. While Dynamo only works out shapes, one with a like result."""
    if not isinstance(lifted, tuple):
        return lifted
    carried, stand_ins = lifted
    if isinstance(carried, Tensor):
        return lambda *arguments: carried if len(arguments) == 4 else arguments[0] + carried
    places = {id(each): at for at, each in enumerate(stand_ins)}

    def function(*arguments: Any) -> Any:
        operands = [arguments[places[id(x)]] if id(x) in places else x for x in carried.operands]
        return carried.module.forward(*operands)[carried.output]

    return function


def opaque_to_dynamo(function: Function) -> Function:
    """A call of `function` becomes one node of the graph."""
    when_imported("torch._dynamo", lambda _: torch.compiler.allow_in_graph(function))
    return never_compiled(function)


def _defer(module: Any) -> Callable[..., tuple[_Subgraph, ...]]:
    outputs = range(len(module.graph.output_node().args[0]))
    return lambda *operands: tuple(_Subgraph(module, operands, at) for at in outputs)


def _probe(_: object) -> None:
    global _wrap, _with_side_effects
    _wrap = LIFTING.needs("torch._higher_order_ops.wrap:dynamo_bypassing_wrapper")
    _with_side_effects = LIFTING.needs(
        "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer"
    )


when_imported("torch._dynamo", _probe)
