"""Tensors as regions of memory."""

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from sdpa._compat.graphs import (
    id_of_storage,
    storage_at,
)
from sdpa._core.broadcasts import unexpanded


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


def is_strided_memory(tensor: Tensor) -> bool:
    """Whether a storage and a `Layout` say all about its values."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def storage_id(tensor: Tensor) -> int:
    return id_of_storage(tensor.untyped_storage())


def borrow(address: int, size: int, device: torch.device, owner: object) -> UntypedStorage:
    """A storage over memory that belongs to `owner`, which it keeps alive."""
    storage = storage_at(address, device, size)
    storage.owner = owner
    return storage


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Copies with the same strides. Even in inference mode, they count their changes."""
    with torch.inference_mode(False):
        copies = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in tensors]
    copy_into(copies, tensors)
    return copies


def copy_into(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        unexpanded(target).copy_(unexpanded(source))


def same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(_bytes(one), _bytes(other))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)
