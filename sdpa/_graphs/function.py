"""`graphed`: chooses, call by call, whether to warm up, record, replay or just call."""

import copy
import functools
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from sdpa._compat.dual_level import may_have_tangents
from sdpa._compat.graphs import GRAPHS
from sdpa._compat.modes import has_dispatch_mode, may_be_transformed
from sdpa._dispatch.forcing import forced_name
from sdpa._graphs import recording
from sdpa._graphs.arguments import Arguments, Parameters
from sdpa._graphs.capture import RECORDERS, Pool, Recorder, turn_to_record
from sdpa._graphs.memory import copies_of
from sdpa._graphs.recording import Graph, WarmUp

P = ParamSpec("P")
R = TypeVar("R")

# `x = step(x)` needs two. More allow for a caller that keeps a few results.
SLOTS = 4


class CacheInfo(NamedTuple):
    hits: int  # Replays.
    misses: int  # Warm-ups and recordings.
    eager: int  # Calls that no graph could serve.
    size: int
    max_graphs: int


@dataclass(eq=False)
class _Slot:
    """A pool in which one result lives at a time, whichever graph made it."""

    pool: Pool
    last_replayed: Graph | None = None

    def is_free(self) -> bool:
        return self.last_replayed is None or not self.last_replayed.outputs.is_held()


@dataclass
class _Entry:
    """All that is known of one key."""

    warmed_up: WarmUp
    inputs: list[Tensor] | None = None  # Its graphs read their copied arguments from here.
    graphs: dict[_Slot, Graph] = field(default_factory=dict)
    has_failed: bool = False  # To record, which is slow and may cost a pool. It is not tried again.


class _Step(NamedTuple):
    run: Callable[[], Any]
    is_replay: bool = False


class Graphed(Generic[P, R]):
    """What `graphed` returns."""

    def __init__(self, fn: Callable[P, R], static: str | Iterable[str], max_graphs: int) -> None:
        if not callable(fn):
            raise RuntimeError(f"fn must be callable, got {type(fn).__name__}")
        if not isinstance(max_graphs, int) or max_graphs < 1:
            raise RuntimeError(f"max_graphs must be an integer of at least 1, got {max_graphs!r}")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._max_graphs = fn, max_graphs
        self._parameters = Parameters(fn, static)
        owner = getattr(fn, "__self__", fn)
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # Least recently used first.
        self._slots: dict[Hashable, list[_Slot]] = {}  # Only one stream's work is ordered.
        self._counts: Counter[str] = Counter()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or recording.thread.is_inside or GRAPHS.why_not:
            return self._fn(*args, **kwargs)
        arguments = Arguments(self._parameters, args, kwargs)
        device = None if self._needs_eager() else arguments.graph_device()
        recorder = None if device is None else RECORDERS.get(device.type)
        with self._lock:
            if device is not None and recorder is not None:
                step = self._plan(arguments, recorder, device)
                if step is not None and step.is_replay:
                    return step.run()
                if step is not None:
                    with turn_to_record() as has_turn:
                        if has_turn:
                            return step.run()
            self._counts["eager"] += 1
        return self._fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Graphed[..., R]":
        """As a method, it keeps graphs of its own for each instance."""
        if instance is None or not isinstance(self._fn, FunctionType):
            return self
        # Not under the method's name, where `super()` would find a subclass's method.
        methods = vars(instance).get("_graphed_methods", {})
        bound = methods.get(self._fn)
        if bound is None or bound._fn.__self__ is not instance:  # A shallow copy shares the dict.
            bound = self._with_no_graphs(MethodType(self._fn, instance))
            vars(instance)["_graphed_methods"] = methods | {self._fn: bound}
        return bound

    def __deepcopy__(self, memo: dict[int, object]) -> "Graphed[..., R]":
        return self._with_no_graphs(copy.deepcopy(self._fn, memo))

    def _with_no_graphs(self, fn: Callable[..., R]) -> "Graphed[..., R]":
        return Graphed(fn, self._parameters.static, self._max_graphs)

    def cache_info(self) -> CacheInfo:
        with self._lock:
            hits, misses, eager = (self._counts[kind] for kind in ("hits", "misses", "eager"))
            return CacheInfo(hits, misses, eager, len(self._entries), self._max_graphs)

    def cache_clear(self) -> None:
        """Drops every graph and zeroes the counts. Outputs that the caller holds stay valid."""
        with self._lock:
            self._entries.clear()
            self._slots.clear()
            self._counts.clear()

    def _needs_eager(self) -> bool:
        """Whether something has to see each operation, which a replay would hide."""
        if may_be_transformed() or may_have_tangents():
            return True
        if has_dispatch_mode() or torch.jit.is_tracing():
            return True
        if self._module is None or not torch.is_grad_enabled():
            return False
        # Weights may be unfrozen after their graph was recorded.
        return any(weight.requires_grad for weight in self._module.parameters())

    def _plan(self, arguments: Arguments, recorder: Recorder, device: torch.device) -> _Step | None:
        """The step that serves this call, or None if it has to run eagerly."""
        stream = recorder.stream(device)
        if stream is None:
            return None
        key = (device, stream, arguments.key(), self._modes(device))
        entry = self._entries.get(key)
        if entry is None:
            return _Step(functools.partial(self._warm_up, key, arguments, recorder, device))
        self._entries.move_to_end(key)
        for slot in entry.graphs:
            if slot.is_free():
                return _Step(
                    functools.partial(self._replay, entry, slot, arguments), is_replay=True
                )
        if entry.has_failed or not entry.warmed_up.can_record:
            return None

        slots = self._slots.setdefault((device, stream), [])
        if len(slots) < SLOTS and not any(slot.is_free() for slot in slots):
            slots.append(_Slot(recorder.new_pool(device)))
        for slot in slots:
            if slot.is_free():
                return _Step(functools.partial(self._record, entry, slot, arguments))
        if torch.is_anomaly_enabled():
            _warn_of_held_outputs(slots)
        return None

    def _modes(self, device: torch.device) -> Hashable:
        """The state, beyond its arguments, that decides which operations a function runs."""
        is_autocast = torch.is_autocast_enabled(device.type)
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_anomaly_enabled(),
            torch.get_autocast_dtype(device.type) if is_autocast else None,
            torch.get_default_dtype(),
            forced_name(),
            self._module is not None and self._module.training,
        )

    def _warm_up(
        self, key: Hashable, arguments: Arguments, recorder: Recorder, device: torch.device
    ) -> R:
        result, warmed_up = recording.warm_up(self._fn, arguments, recorder, device)
        self._entries[key] = _Entry(warmed_up)
        if len(self._entries) > self._max_graphs:
            self._entries.popitem(last=False)
        self._counts["misses"] += 1
        return result

    def _record(self, entry: _Entry, slot: _Slot, arguments: Arguments) -> R:
        if entry.inputs is None:
            entry.inputs = copies_of(arguments.copied)
        try:
            graph = Graph(self._fn, arguments, entry.inputs, slot.pool, entry.warmed_up)
        except Exception:
            entry.has_failed = True
            raise
        entry.graphs[slot] = graph
        self._counts["misses"] += 1
        return graph.first_result()

    def _replay(self, entry: _Entry, slot: _Slot, arguments: Arguments) -> R:
        slot.last_replayed = entry.graphs[slot]
        self._counts["hits"] += 1
        return slot.last_replayed.replay(arguments)


def _warn_of_held_outputs(slots: list[_Slot]) -> None:
    graphs = [slot.last_replayed for slot in slots if slot.last_replayed is not None]
    origins = {f"\nThe graph's {name} {at}" for g in graphs for name, at in g.origins.items()}
    warnings.warn(
        f"This call runs eagerly, because the results of {SLOTS} replays are still held. "
        f"Clone what you keep.{''.join(sorted(origins))}",
        RuntimeWarning,
        stacklevel=4,
    )


def graphed(
    fn: Callable[P, R], *, static: str | Iterable[str] = (), max_graphs: int = 32
) -> Graphed[P, R]:
    """Wraps a function of tensors, so that repeated calls on CUDA replay a graph of it.

    For each key, the first call warms up, the second records, and the rest replay. An output that
    the caller still holds is never overwritten. Calls on the CPU, or that need grad, run eagerly.

    Args:
        fn: It must not wait for the device, as `.item()` does. A replay skips its Python code.
        static: Names the arguments that are used in place and keyed by address, such as a KV cache.
            Other tensors are copied in, and changing one in place raises.
        max_graphs: How many keys are kept. The least recently used one is dropped.
    """
    return Graphed(fn, static, max_graphs)
