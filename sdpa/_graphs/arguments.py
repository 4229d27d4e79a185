"""A call's arguments: which are used in place, which are copied, and which graph they select."""

import enum
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from sdpa._compat.graphs import tree_flatten, tree_unflatten
from sdpa._graphs.memory import is_strided_memory, storage_id

# Values that cannot change after a graph has baked them in.
CONSTANTS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)


class Parameters:
    """A function's signature, and which of its parameters are static."""

    def __init__(self, fn: Callable[..., Any], static: str | Iterable[str]) -> None:
        try:
            self.signature = inspect.signature(
                fn.forward if isinstance(fn, torch.nn.Module) else fn
            )
        except ValueError:  # PyTorch's built-in functions have none.
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        is_many = isinstance(static, Iterable) and not isinstance(static, str)
        self.static: tuple[Any, ...] = tuple(static) if is_many else (static,)
        known = list(self.signature.parameters)
        for name in self.static:
            if name not in known:
                raise RuntimeError(
                    f"static must name parameters of fn, which has {known}, got {name!r}"
                )


class Arguments:
    """The arguments of one call, with their tuples, lists and dicts flattened."""

    def __init__(self, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]):
        self._bound = parameters.signature.bind(*args, **kwargs)
        self._static_names = parameters.static
        self._trees = {name: tree_flatten(value) for name, value in self._bound.arguments.items()}
        self.static: list[Tensor] = []
        self.copied: list[Tensor] = []
        self.copied_names: list[str] = []
        for name, (leaves, _) in self._trees.items():
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            if name in self._static_names:
                self.static += tensors
            else:
                self.copied += tensors
                self.copied_names += [name] * len(tensors)

    def graph_device(self) -> torch.device | None:
        """The one device of all tensors, or None if a graph cannot stand for this call."""
        tensors = self.static + self.copied
        devices = {tensor.device for tensor in tensors}
        if len(devices) != 1 or not all(map(is_strided_memory, tensors)):
            return None
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return None
        # A copy would miss what the function writes through the static argument.
        if not set(map(storage_id, self.static)).isdisjoint(map(storage_id, self.copied)):
            return None
        return devices.pop()

    def key(self) -> Hashable:
        return tuple(
            (name, structure, *[self._leaf_key(name, leaf) for leaf in leaves])
            for name, (leaves, structure) in self._trees.items()
        )

    def with_copies(self, copies: list[Tensor]) -> inspect.BoundArguments:
        """The same call, with `copies` in place of `self.copied`."""
        values, remaining = dict(self._bound.arguments), iter(copies)
        for name in dict.fromkeys(self.copied_names):
            leaves, structure = self._trees[name]
            swapped = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            values[name] = tree_unflatten(swapped, structure)
        return inspect.BoundArguments(self._bound.signature, values)

    def _leaf_key(self, name: str, leaf: object) -> Hashable:
        is_static = name in self._static_names
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.data_ptr() if is_static else None
        if isinstance(leaf, CONSTANTS):
            # As text, -0.0 differs from 0.0 and NaN equals itself.
            kind: type = type(leaf)
            return kind, repr(leaf) if isinstance(leaf, (float, complex)) else leaf
        if is_static:
            return _Identity(leaf)
        raise RuntimeError(
            f"{name} must hold only tensors, numbers, strings, dtypes, devices and None, "
            f"or be named in static, got {type(leaf).__name__}"
        )


class _Identity:
    """Compares by `is`. It keeps its object alive, so that no other takes the same id."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __hash__(self) -> int:
        return id(self._target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._target is self._target
