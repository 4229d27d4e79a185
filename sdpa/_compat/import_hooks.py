"""Waits for parts of PyTorch that are slow to import, instead of importing them."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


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
