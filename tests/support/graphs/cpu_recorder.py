"""Graph capture for CPU tensors, with the hazards of CUDA's.

A replay runs no Python of the recorded function. It repeats the operators on the recorded
addresses, whoever uses them by then, and graphs of one pool reuse each other's freed memory.
"""

import weakref

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sdpa._graphs.memory import Layout, borrow, storage_id

CPU = torch.device("cpu")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Block:
    def __init__(self, size):
        self.memory = torch.UntypedStorage(size)
        self.user = None

    def storage(self):
        return borrow(self.memory.data_ptr(), self.memory.nbytes(), CPU, self.memory)

    def allocate(self):
        storage = self.storage()
        self.user = StorageWeakRef(storage)
        return storage


class CpuPool:
    def __init__(self):
        self.blocks = []

    def record(self, work):
        with Tape(self) as tape:
            result = work()
        return result, tape.replay

    def allocate(self, size):
        for block in self.blocks:
            if block.memory.nbytes() == size and block.user.expired():
                return block.allocate()
        self.blocks.append(Block(size))
        return self.blocks[-1].allocate()

    def by_address(self, tensor):
        """The same memory, without counting as a use of it."""
        for block in self.blocks:
            if block.user.cdata == storage_id(tensor):
                return Layout.of(tensor).over(block.storage())
        return Layout.of(tensor).over(tensor.untyped_storage())


class Tape(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # Inference mode leaves composite operators whole.
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if waits_for_device(op, args):
            raise RuntimeError(f"{op} is not permitted while capturing")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)

        given = {storage_id(tensor) for tensor in tensors_in((args, kwargs))}
        inputs = tree_map_only(Tensor, self.pool.by_address, (args, kwargs))
        result = tree_map_only(
            Tensor, lambda t: t if storage_id(t) in given else self.move(t), op(*args, **kwargs)
        )
        targets = [
            None if storage_id(t) in given else self.pool.by_address(t) for t in tensors_in(result)
        ]
        self.steps.append((op, *inputs, targets))
        return result

    def move(self, tensor):
        storage = tensor.untyped_storage()
        return Layout.of(tensor).over(self.pool.allocate(storage.nbytes()).copy_(storage))

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, targets in self.steps:
                for target, result in zip(targets, tensors_in(op(*args, **kwargs)), strict=True):
                    if target is not None:
                        target.untyped_storage().copy_(result.untyped_storage())


def waits_for_device(op, args):
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


class CpuRecorder:
    def __init__(self):
        self.pools = weakref.WeakSet()

    def stream(self, device):
        return 0

    def warm_up(self, device, work):
        return work()

    def new_pool(self, device):
        self.pools.add(pool := CpuPool())
        return pool
