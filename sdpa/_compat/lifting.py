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
_apply_function: Any = None

# What stands for a function in a graph: its result or its subgraph, and its stand-in arguments.
# A function that breaks the graph stands for itself.
Lifted = tuple[Any, Sequence[Tensor]] | Callable[..., Any]


class _Subgraph:
    def __init__(self, module: Any, operands: Sequence[Any], output: int) -> None:
        self.module, self.operands, self.output = module, operands, output


def lift(
    function: Callable[..., Any], arguments: Sequence[Tensor], mode: type[TorchFunctionMode]
) -> Lifted:
    """For Dynamo to trace. It sees `function` called on `arguments` under `mode`."""
    LIFTING.require()  # Dynamo then leaves the call to eager code, if it may.

    def body(*arguments: Tensor) -> Tensor:
        copies = [each.clone() for each in arguments]  # A subgraph must not change its inputs.
        with mode():
            result = function(*copies)
        if isinstance(result, Tensor):
            return result.clone()
        return torch.tensor(result, device=arguments[0].device)

    # Entering a mode counts as a side effect.
    result = _wrap(_defer, lambda *given: _with_side_effects(body, *given), *arguments)
    return function if result is None else (result, arguments)


def restored(lifted: Lifted | None) -> Any:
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


def _defer(module: Any) -> Callable[..., tuple[Any, ...] | None]:
    if not isinstance(module, torch.fx.GraphModule):  # After a graph break.
        return lambda *operands: None
    if calls := module.graph.find_nodes(op="call_function", target=_apply_function):
        for node in calls:
            node.target = _apply_under_vmap
        module.recompile()
    inputs = module.graph.find_nodes(op="placeholder")
    results: Any = module.graph.output_node().args[0]

    def outputs(*operands: Any) -> tuple[Any, ...]:
        """In an export, later code may get a captured tensor from here."""
        passed_on = dict(zip(inputs, operands, strict=True))
        nodes = enumerate(results)
        return tuple(passed_on.get(node, _Subgraph(module, operands, at)) for at, node in nodes)

    return outputs


def _apply_under_vmap(
    forward_graph: Any, backward_graph: Any, *inputs: Any, non_differentiable_idx: Any, **_: Any
) -> Any:
    """Dynamo's form of an `autograd.Function`, which as torch has it cannot be mapped."""

    class Mappable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return forward_graph(*inputs)[0]

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs])
            ctx.mark_non_differentiable(*[output[at] for at in non_differentiable_idx])

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            pairs = zip(ctx.saved_tensors, inputs, strict=True)
            with torch.no_grad():
                _, saved = forward_graph(*[other if x is None else x for x, other in pairs])
                return backward_graph(*grads, *saved)

    return Mappable.apply(*inputs)


def _probe(_: object) -> None:
    global _wrap, _with_side_effects, _apply_function
    _wrap = LIFTING.needs("torch._higher_order_ops.wrap:dynamo_bypassing_wrapper")
    _with_side_effects = LIFTING.needs(
        "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer"
    )
    _apply_function = LIFTING.needs("torch._functorch.autograd_function:autograd_function_apply")


when_imported("torch._dynamo", _probe)
