"""Bridges to other libraries. Each imports its library only when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sdpa.integrations import transformers as transformers


def __getattr__(name: str) -> Any:
    if name == "transformers":
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
