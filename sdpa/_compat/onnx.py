"""Where `torch.onnx.export` breaks operators into those that it can translate."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from torch.fx import GraphModule

from sdpa._compat.import_hooks import when_imported
from sdpa._compat.operators import Operator
from sdpa._compat.probes import optional

_PASSES, _DECOMPOSE = "torch.onnx._internal.exporter._fx_passes", "decompose_with_registry"


def decompose_for_onnx(namespace: str, lower: Callable[[Operator], Callable[..., Any]]) -> None:
    """Has the exporter trace `lower(operator)` in place of each operator in `namespace`.

    torch's table of decompositions would also reach `torch.compile`, and cannot hold an operator
    that writes to its arguments.
    """

    def hook(module: ModuleType) -> None:
        decompose = optional(f"{_PASSES}:{_DECOMPOSE}", None)
        if decompose is None:
            return

        @wraps(decompose)
        def decompose_ours_too(program: Any, *arguments: Any, **options: Any) -> Any:
            operators = {
                node: node.target
                for part in program.graph_module.modules()
                if isinstance(part, GraphModule)
                for node in part.graph.nodes
                if getattr(node.target, "namespace", None) == namespace
            }
            try:
                _retarget({node: lower(operator) for node, operator in operators.items()})
                return decompose(program, *arguments, **options)
            finally:
                _retarget(operators)  # The program may be the caller's.

        setattr(module, _DECOMPOSE, decompose_ours_too)

    when_imported(_PASSES, hook)


def _retarget(targets: dict[Any, Any]) -> None:
    for node, target in targets.items():
        node.target = target
    for module in {node.graph.owning_module for node in targets}:
        module.recompile()
