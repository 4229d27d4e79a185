"""A graph's results: the tensors that stand for them, and whether the caller still holds one."""

import sys
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from sdpa._compat.graphs import (
    id_of_storage,
    storage_use_count,
    tensor_use_count,
    tree_flatten,
    tree_unflatten,
)
from sdpa._graphs.capture import Pool
from sdpa._graphs.memory import Layout, borrow, storage_id


class _Block(NamedTuple):
    """The pool memory behind one or more outputs."""

    address: int
    size: int
    device: torch.device


class Outputs:
    """Describes what a recording returned, and keeps none of the tensors that it made.

    Their memory thus goes back to the pool, for other graphs to use. A replay writes to the same
    addresses all the same, and hands out cached tensors that borrow them.
    """

    def __init__(self, result: Any, pool: Pool, outside: Container[int]) -> None:
        """`outside` has the ids of storages that the recording did not make, such as a cache's."""
        self._pool = pool
        self._leaves, self._structure = tree_flatten(result)
        self._blocks: dict[int, _Block] = {}
        self._made: dict[int, tuple[int, Layout]] = {}  # By leaf: its block, and its place there.
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor) and storage_id(leaf) not in outside:
                storage, block = leaf.untyped_storage(), storage_id(leaf)
                self._blocks[block] = _Block(storage.data_ptr(), storage.nbytes(), leaf.device)
                self._made[index] = block, Layout.of(leaf)
                self._leaves[index] = None
        self._storages: dict[int, UntypedStorage] = {}  # By block.
        self._cached: dict[int, Tensor] = {}  # By leaf.
        self._unheld_counts: list[int] = []
        self._disowned: list[StorageWeakRef] = []

    def copy(self) -> Any:
        """The result in ordinary memory, which the caller owns."""
        storages = {block: storage.clone() for block, storage in self._borrow().items()}
        return self._assemble(self._tensors_over(storages))

    def cached(self) -> Any:
        """The result in place, as the same tensor objects every time. None may be held."""
        if not self._cached:
            self._storages = self._borrow()
            self._cached = self._tensors_over(self._storages)
            self._unheld_counts = self._reference_counts()
        torch.autograd.graph.increment_version(list(self._cached.values()))
        return self._assemble(self._cached)

    def is_held(self) -> bool:
        """Whether anything but this object can reach the memory of a cached output.

        A view, a `.grad` and a tensor saved for backward all count. So does a cast in autocast's
        cache, which keeps its source: it can therefore never outlive the values it was made from.
        """
        if not self._are_untouched():
            self._disown()
        if self._cached:
            return self._reference_counts() != self._unheld_counts
        return not all(storage.expired() for storage in self._disowned)

    def _reference_counts(self) -> list[int]:
        """From Python and from C++, to each cached tensor and to each storage."""
        counts = []
        for tensor in self._cached.values():
            counts += [sys.getrefcount(tensor), tensor_use_count(tensor)]
        for storage in self._storages.values():
            counts += [sys.getrefcount(storage), storage_use_count(id_of_storage(storage))]
        return counts

    def _are_untouched(self) -> bool:
        """A caller may have reshaped an output in place, or made it a leaf of autograd."""
        for index, tensor in self._cached.items():
            block, layout = self._made[index]
            if tensor.requires_grad or tensor.grad is not None or tensor.__dict__:
                return False
            if Layout.of(tensor) != layout or storage_id(tensor) != id_of_storage(
                self._storages[block]
            ):
                return False
        return True

    def _disown(self) -> None:
        """Leaves the cached tensors to the caller. They are held until their storages die."""
        self._disowned = [StorageWeakRef(storage) for storage in self._storages.values()]
        self._cached, self._storages = {}, {}

    def _borrow(self) -> dict[int, UntypedStorage]:
        return {name: borrow(*block, self._pool) for name, block in self._blocks.items()}

    def _tensors_over(self, storages: dict[int, UntypedStorage]) -> dict[int, Tensor]:
        return {at: layout.over(storages[block]) for at, (block, layout) in self._made.items()}

    def _assemble(self, made: dict[int, Tensor]) -> Any:
        leaves = [made.get(index, leaf) for index, leaf in enumerate(self._leaves)]
        return tree_unflatten(leaves, self._structure)
