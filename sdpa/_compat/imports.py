"""Adapts to parts of PyTorch that are slow to import, without importing them."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

import torch

Hook = Callable[[ModuleType], None]
Function = TypeVar("Function", bound=Callable[..., Any])


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(kernel: Function) -> Function:
    """`torch.compiler.disable` for a function that the dispatcher calls, at no cost per call.

    Where Dynamo gives up on a frame, it goes on to compile the frames below: a kernel's too.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip_with_callees = frames._FrameExecStrategy(
        frames._FrameAction.SKIP, frames._FrameAction.SKIP
    )
    frames.set_code_exec_strategy(kernel.__code__, skip_with_callees)
    return kernel


def when_imported(name: str, hook: Hook) -> None:
    """Calls `hook(module)` now if the module is loaded, and otherwise as soon as it is."""
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, hook))


class _Watcher:
    """Stands in for one module's finder and loader, and leaves the work to the real ones."""

    def __init__(self, name: str, hook: Hook) -> None:
        self._name, self._hook, self._is_searching = name, hook, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._name = ""  # Leaving `sys.meta_path` would disturb another thread's walk over it.
        self._hook(module)
