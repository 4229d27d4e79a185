"""Under anomaly mode, says where a graph's outputs were made. A replay has no stack to show."""

import traceback
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.graphs import (
    TorchDispatchMode,
    has_storage,
    keystr,
    tree_leaves,
    tree_leaves_with_path,
)
from sdpa._graphs.memory import storage_id

_MACHINERY = (str(Path(torch.__file__).parent / "_"), str(Path(__file__).parent))


class Origins(TorchDispatchMode):
    """Notes the Python stack of the last operation to write each storage."""

    def __init__(self) -> None:
        super().__init__()
        self._by_storage: dict[int, str] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            frames = [f for f in traceback.extract_stack() if not f.filename.startswith(_MACHINERY)]
            origin = f"was made by {op} at:\n{''.join(traceback.format_list(frames))}"
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor) and has_storage(leaf):
                    self._by_storage[storage_id(leaf)] = origin
        return result

    def of(self, result: Any, outside: Container[int]) -> dict[str, str]:
        """By name, where each of the result's tensors was made, unless its storage is `outside`."""
        return {
            name: self._by_storage.get(storage_id(tensor), "was made outside PyTorch's operators")
            for name, tensor in _named_tensors(result)
            if storage_id(tensor) not in outside
        }


def check_for_nan(result: Any, origins: dict[str, str]) -> None:
    for name, tensor in _named_tensors(result):
        # A cache that is passed through may hold anything in its unused slots.
        if name in origins and tensor.isnan().any():
            raise RuntimeError(f"the graph's {name} holds NaN. It {origins[name]}")


def _named_tensors(result: Any) -> list[tuple[str, Tensor]]:
    leaves = tree_leaves_with_path(result)
    return [(f"output{keystr(path)}", leaf) for path, leaf in leaves if isinstance(leaf, Tensor)]
