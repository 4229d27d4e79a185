"""Running a function on stand-ins for its arguments: to warm it up, and to record it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from sdpa._compat.graphs import tree_leaves, tree_map_only
from sdpa._compat.modes import changes_so_far
from sdpa._graphs.anomaly import Origins, check_for_nan
from sdpa._graphs.arguments import CONSTANTS, Arguments
from sdpa._graphs.capture import Pool, Recorder
from sdpa._graphs.memory import copies_of, copy_into, is_strided_memory, same_bits, storage_id
from sdpa._graphs.outputs import Outputs


class _ThreadState(threading.local):
    is_inside = False  # Of a function that is being warmed up or recorded.


thread = _ThreadState()


class WarmUp:
    """What an unrecorded run shows about a function."""

    def __init__(self, result: Any, device: torch.device) -> None:
        leaves = tree_leaves(result)
        self.can_record = all(_can_replay(leaf, device) for leaf in leaves)
        tensors = [leaf for leaf in leaves if self.can_record and isinstance(leaf, Tensor)]
        # A storage that a later run returns again is none of its making. The weak references keep
        # the ids from being reused.
        self.storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def warm_up(
    fn: Callable[..., Any], arguments: Arguments, recorder: Recorder, device: torch.device
) -> tuple[Any, WarmUp]:
    copies = copies_of(arguments.copied)
    result = recorder.warm_up(device, lambda: _run(fn, arguments, copies))
    # Custom kernels write without PyTorch's counting it.
    for name, copy, given in zip(arguments.copied_names, copies, arguments.copied, strict=True):
        if not same_bits(copy, given):
            raise _mutation_error(name)
    return result, WarmUp(result, device)


class Graph:
    """One recording. Making it runs the function once, and `first_result` is that run's."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        inputs: list[Tensor],
        pool: Pool,
        warmed_up: WarmUp,
    ) -> None:
        tracker = Origins() if torch.is_anomaly_enabled() else None

        def work() -> Any:
            with tracker or nullcontext():
                return tree_map_only(Tensor, unshared, _run(fn, arguments, inputs))

        def unshared(output: Tensor) -> Tensor:  # The next call overwrites the inputs.
            return output.clone() if storage_id(output) in map(storage_id, inputs) else output

        versions = _versions(arguments.static)
        self._inputs = inputs
        copy_into(inputs, arguments.copied)
        result, self._replay = pool.record(work)
        changes = zip(versions, _versions(arguments.static), strict=True)
        self._written = [at for at, (before, after) in enumerate(changes) if before != after]
        outside = {*map(storage_id, arguments.static), *[ref.cdata for ref in warmed_up.storages]}
        self.outputs = Outputs(result, pool, outside)
        self.origins = tracker.of(result, outside) if tracker else {}

    def first_result(self) -> Any:
        return self._checked(self.outputs.copy())

    def replay(self, arguments: Arguments) -> Any:
        copy_into(self._inputs, arguments.copied)
        self._replay()
        # As eager code would, tell autograd that what it saved of these has changed.
        torch.autograd.graph.increment_version([arguments.static[at] for at in self._written])
        return self._checked(self.outputs.cached())

    def _checked(self, result: Any) -> Any:
        if self.origins and torch.is_anomaly_check_nan_enabled():
            check_for_nan(result, self.origins)
        return result


def _run(fn: Callable[..., Any], arguments: Arguments, copies: list[Tensor]) -> Any:
    call, versions = arguments.with_copies(copies), _versions(copies)
    with _as_if_recording():
        result = fn(*call.args, **call.kwargs)
    for name, before, copy in zip(arguments.copied_names, versions, copies, strict=True):
        if changes_so_far(copy) != before:
            raise _mutation_error(name)
    return result


@contextmanager
def _as_if_recording() -> Iterator[None]:
    # A graph must make its own casts: a cached one goes stale, and is freed with its region.
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    thread.is_inside = True
    try:
        yield
    finally:
        thread.is_inside = False
        torch.set_autocast_cache_enabled(was_caching)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [changes_so_far(tensor) for tensor in tensors]


def _can_replay(output: object, device: torch.device) -> bool:
    if not isinstance(output, Tensor):
        return isinstance(output, CONSTANTS)  # Any other object might hide a tensor.
    needs_grad = output.requires_grad and torch.is_grad_enabled()
    return is_strided_memory(output) and output.device == device and not needs_grad


def _mutation_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"fn may change only static arguments in place, but it changed {name}: "
        f"pass static=[{name!r}], or clone it first. The caller's tensor is unchanged"
    )
