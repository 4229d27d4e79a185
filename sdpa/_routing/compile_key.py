"""Keeps compiled code true to `activate()`.

Dynamo records a call of PyTorch's function, and which kernel that means is only settled further
down. So neither its guards nor the keys of the caches on disk can tell the routings apart. From the
first `activate()` on, we add the routing to both.
"""

import sys
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch

from sdpa._compat.imports import when_imported
from sdpa._dispatch.forcing import forced_name


class _Routing:
    is_active = False

    @property
    def key(self) -> str:
        return f"sdpa:{forced_name()}" if self.is_active else ""


routing = _Routing()


@cache
def key_compiled_code_on_routing() -> None:
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()  # What is compiled so far has no guard.
    when_imported("torch._dynamo.output_graph", _wrap_backend_calls)


def _wrap_backend_calls(output_graph: ModuleType) -> None:
    call_backend = output_graph.OutputGraph.call_user_compiler

    @wraps(call_backend)
    def call_backend_keyed(graph: Any, *arguments: Any, **options: Any) -> Any:
        if not graph.export:
            _guard_routing(graph)
        # Set here and not by `activate()`, because a config holds for one thread only.
        config: Any = torch.compiler.config
        with config.patch(cache_key_tag=config.cache_key_tag + routing.key):
            return call_backend(graph, *arguments, **options)

    output_graph.OutputGraph.call_user_compiler = call_backend_keyed


def _guard_routing(graph: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    key = AttrSource(AttrSource(graph.root_tx.import_source(__name__), "routing"), "key")
    install_guard(key.make_guard(GuardBuilder.EQUALS_MATCH))
