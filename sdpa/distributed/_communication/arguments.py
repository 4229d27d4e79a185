"""Checks that the public functions share. All of them trace."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from sdpa._compat.dual_level import may_have_tangents
from sdpa._compat.modes import is_transformed
from sdpa._core.transforms import has_tangent


def name_and_size(group: ProcessGroup | None) -> tuple[str, int]:
    """All that a compiled graph knows of a group. The rank stays inside the operators."""
    if not dist.is_initialized():
        raise RuntimeError("sdpa.distributed needs torch.distributed.init_process_group() first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise RuntimeError(
            f"group must be None or a ProcessGroup that this rank belongs to, got {group!r}"
        )
    return group.group_name, group.size()


def check_local(**tensors: object) -> None:
    """Rejects what the operators would get wrong or cannot take."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.is_nested or hasattr(tensor, "device_mesh"):
            raise RuntimeError(
                f"{name} must be this rank's own dense tensor, got {type(tensor).__name__}"
            )
        if may_have_tangents() and has_tangent((tensor,)):
            raise RuntimeError(f"{name} must have no tangent: there is no forward-mode AD here")
    if is_transformed(tensors.values()):
        raise RuntimeError("sdpa.distributed cannot be called under torch.func transforms")


def checked_dim(dim: object, tensor: Tensor) -> int:
    dims = tensor.dim()
    if not (isinstance(dim, int) and -dims <= dim < dims):
        raise RuntimeError(f"dim must be from {-dims} to {dims - 1}, got {dim!r}")
    return dim % dims


def check_multiple(what: str, size: int, of: int) -> None:
    if size % of != 0:
        raise RuntimeError(f"{what} must be a multiple of {of}, got {size}")
