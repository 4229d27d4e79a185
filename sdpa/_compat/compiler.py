"""Talks to `torch.compile` and the other tracers without importing them, which takes seconds."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch

from sdpa._compat.import_hooks import when_imported
from sdpa._compat.probes import Feature, optional

Function = TypeVar("Function", bound=Callable[..., Any])

# What stands for a plain tensor while tracing. Backends decline the types that are not found.
TRACING_TYPES = tuple(
    found
    for path in ("fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor")
    if (found := optional(f"torch._subclasses.{path}", None))
)
is_fake = optional(
    "torch._subclasses.fake_tensor:is_fake", lambda tensor: isinstance(tensor, TRACING_TYPES)
)

_SKIPPING = Feature("hiding kernels from Dynamo")
_FRAMES = "torch:_C._dynamo.eval_frame"
_set_strategy = _SKIPPING.needs(f"{_FRAMES}.set_code_exec_strategy")
_Strategy = _SKIPPING.needs(f"{_FRAMES}._FrameExecStrategy")
_SKIP = _SKIPPING.needs(f"{_FRAMES}._FrameAction.SKIP")

KEYED_CODE = Feature("routing compiled code")


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(kernel: Function) -> Function:
    """`torch.compiler.disable` for a function that the dispatcher calls, at no cost per call.

    Where Dynamo gives up on a frame, it goes on to compile the frames below: a kernel's too.
    """
    if _SKIPPING.why_not is None:
        _set_strategy(kernel.__code__, _Strategy(_SKIP, _SKIP))
    return kernel


def key_compiled_code_on(module_name: str, holder: str) -> None:
    """Adds the string `<module>.<holder>.key` to every graph's guards and its key on disk."""
    if "torch._dynamo" in sys.modules:  # What is compiled so far has no such guard.
        optional("torch._dynamo:reset_code_caches", torch.compiler.reset)()
    when_imported("torch._dynamo", lambda _: _wrap_backend_calls(module_name, holder))


def _wrap_backend_calls(module_name: str, holder: str) -> None:
    needs = KEYED_CODE.needs
    graph_class = needs("torch._dynamo.output_graph:OutputGraph")
    call_backend = needs("torch._dynamo.output_graph:OutputGraph.call_user_compiler")
    import_source = needs("torch._dynamo.symbolic_convert:InstructionTranslator.import_source")
    attribute = needs("torch._dynamo.source:AttrSource")
    install_guard = needs("torch._dynamo.guards:install_guard")
    equals = needs("torch._dynamo.guards:GuardBuilder.EQUALS_MATCH")
    if KEYED_CODE.why_not is not None:
        return

    @wraps(call_backend)
    def call_backend_keyed(graph: Any, *arguments: Any, **options: Any) -> Any:
        if not graph.export:
            source = attribute(attribute(import_source(graph.root_tx, module_name), holder), "key")
            install_guard(source.make_guard(equals))
        # Set here and not once for all, because a config holds for one thread only.
        config: Any = torch.compiler.config
        key = getattr(sys.modules[module_name], holder).key
        with config.patch(cache_key_tag=config.cache_key_tag + key):
            return call_backend(graph, *arguments, **options)

    graph_class.call_user_compiler = call_backend_keyed
