"""Tells observers about this library's communication, from a thread of their own."""

import atexit
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle

from sdpa.distributed._communication.courier import Courier, Hook

_SECONDS_AT_EXIT = 2.0


@dataclass(frozen=True)
class CollectiveEvent:
    """One message, or one rank's part in one collective."""

    operation: str  # such as "ring_attention_forward"
    step: int  # within the operation; 0 is the roll call
    kind: str  # "send", "recv", or a collective such as "all_reduce"
    peer: int | None  # a global rank; None in a collective
    bytes: int
    group_name: str
    duration: float | None = None  # seconds from its start until it was seen to have ended
    error: BaseException | None = None


# Ordered dicts, because a handle needs a weak reference.
start_hooks: OrderedDict[int, Hook] = OrderedDict()
end_hooks: OrderedDict[int, Hook] = OrderedDict()
_group_hooks: OrderedDict[int, tuple[Hook, WeakSet[ProcessGroup]]] = OrderedDict()


def register_collective_start_hook(hook: Callable[[CollectiveEvent], object]) -> RemovableHandle:
    """Calls `hook(event)` for each transfer that starts, until the handle's `remove()`."""
    return _register(start_hooks, hook, hook)


def register_collective_end_hook(hook: Callable[[CollectiveEvent], object]) -> RemovableHandle:
    """Calls `hook(event)`, with its `duration` and `error`, for each transfer that ends."""
    return _register(end_hooks, hook, hook)


def register_process_group_hook(hook: Callable[[ProcessGroup], object]) -> RemovableHandle:
    """Calls `hook(group)` the first time from now on that this library communicates in a group."""
    return _register(_group_hooks, hook, (hook, WeakSet()))


def announce(hooks: OrderedDict[int, Hook], event: CollectiveEvent) -> None:
    for hook in list(hooks.values()):
        courier.post(hook, event)


def announce_group(group: ProcessGroup) -> None:
    for hook, seen in list(_group_hooks.values()):
        if group not in seen:
            seen.add(group)
            courier.post(hook, group)


def _register(table: OrderedDict[int, Any], hook: Hook, entry: object) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"hook must be callable, got {type(hook).__name__}")
    courier.start()
    handle = RemovableHandle(table)
    table[handle.id] = entry
    return handle


courier = Courier()
# The event that matters most is the error that ends the process.
atexit.register(courier.close, _SECONDS_AT_EXIT)
