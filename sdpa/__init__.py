"""Fused attention kernels for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sdpa import flash_attn
from sdpa._api.dense import attention
from sdpa._api.drop_in import scaled_dot_product_attention
from sdpa._api.explanation import explain
from sdpa._api.merging import merge
from sdpa._api.quantization import quantize
from sdpa._backends.kernel import SUBCLASS_RULES as _SUBCLASS_RULES
from sdpa._core.version import VERSION as _VERSION
from sdpa._dispatch.forcing import backend
from sdpa._ops import onnx as _onnx  # noqa: F401  It waits for the exporter.
from sdpa._routing.activate import activate, deactivate

if TYPE_CHECKING:
    from sdpa import distributed as distributed
    from sdpa import flex_attention as flex_attention
    from sdpa import integrations as integrations
    from sdpa._graphs import graphed

__version__ = _VERSION

_SUBCLASS_RULES["DTensor"] = lambda: import_module("sdpa.distributed._dtensor.rules")

# The subpackages stay out, so that `from sdpa import *` works in a torch without `distributed`.
__all__ = [
    "activate",
    "attention",
    "backend",
    "deactivate",
    "explain",
    "flash_attn",
    "graphed",
    "merge",
    "quantize",
    "scaled_dot_product_attention",
]


def __getattr__(name: str) -> Any:
    """Imports the larger parts on first use."""
    if name in ("distributed", "flex_attention", "integrations"):
        return import_module(f"sdpa.{name}")
    if name == "graphed":
        return import_module("sdpa._graphs").graphed
    raise AttributeError(f"module 'sdpa' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), "distributed", "flex_attention", "graphed", "integrations"})
