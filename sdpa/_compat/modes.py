"""Which of PyTorch's modes and transforms are at work. One that cannot be asked counts as on."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from sdpa._compat.dual_level import may_have_tangents
from sdpa._compat.probes import Feature, optional


def _assume_so() -> bool:
    return True


has_dispatch_mode = optional("torch:_C._len_torch_dispatch_stack", _assume_so)
is_profiling = optional("torch:_C._autograd._profiler_enabled", _assume_so)
is_tracing = optional("torch:_C._is_tracing", torch.jit.is_tracing)
may_autocast = optional("torch:_C._is_any_autocast_enabled", _assume_so)
may_be_transformed = optional("torch:_C._are_functorch_transforms_active", _assume_so)
# Unlike `record_function`, this is no operator, so no tracer records it.
profiler_range = optional("torch:_C._profiler._RecordFunctionFast", nullcontext)

_KNOWS_TRANSFORMS = may_be_transformed is not _assume_so
_KNOWS_VERSIONS = optional("torch:Tensor._version", None) is not None

_VMAP = Feature("running kernels under vmap")
_innermost_transform = _VMAP.needs(
    "torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter"
)
_VMAP_KEY = _VMAP.needs("torch:_C._functorch.TransformType.Vmap")


def is_watched(tensor: Tensor) -> bool:
    """Whether a tracer, mode, transform or subclass would see an operator called on `tensor`."""
    return (
        is_dynamo_compiling()
        or type(tensor) is not Tensor
        or may_be_transformed()
        or may_have_tangents()
        or has_dispatch_mode()
        or has_torch_function_unary(tensor)
        or is_tracing()
        or is_profiling()
    )


def changes_so_far(tensor: Tensor) -> int:
    """How often it has been changed in place. Tensors made in inference mode keep no count."""
    return tensor._version if _KNOWS_VERSIONS and not tensor.is_inference() else 0


def is_transformed(values: Iterable[object]) -> bool:
    """Whether a call on `values` is under a `torch.func` transform."""
    if _KNOWS_TRANSFORMS:
        return may_be_transformed()
    tensors = [value for value in values if isinstance(value, Tensor)]
    return any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors)


def is_only_vmapped() -> bool:
    """Whether every open transform is surely a vmap."""
    if not may_be_transformed():
        return True
    if _VMAP.why_not is not None or not _KNOWS_TRANSFORMS:
        return False
    transform = _innermost_transform()
    if transform.key() != _VMAP_KEY:
        return False
    with transform.lower():
        return is_only_vmapped()
