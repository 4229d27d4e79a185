"""All of this package's communication: numbered steps, reported to hooks, with named failures."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from sdpa._compat.distributed import gloo_timeout, group_named
from sdpa.distributed._communication import hooks
from sdpa.distributed._communication.errors import is_about_a_peer, peer_error

# gloo matches messages by tag, so ours never meet the application's.
_DATA_TAG = 0x5D9A
ROLL_CALL_TAG = _DATA_TAG + 1
_BACKENDS_OWN_TIMEOUT, _LEAST_TIMEOUT = timedelta(0), timedelta(milliseconds=1)

Message = tuple[int, Tensor]  # (the peer's rank in the group, a contiguous tensor)

# The devices on which each group has been connected.
_connected: WeakKeyDictionary[dist.ProcessGroup, set[torch.device]] = WeakKeyDictionary()


@dataclass
class _Transfer:
    """What one call to the backend started."""

    events: list[hooks.CollectiveEvent]
    started: float = field(default_factory=time.perf_counter)
    works: Sequence[dist.Work] = ()
    failure: RuntimeError | None = None
    timeout: timedelta | None = None  # None leaves it to the backend.


class Channel:
    """One operation's use of a group. Each transfer is a step, counted from 1."""

    def __init__(self, operation: str, group_name: str) -> None:
        self.operation = operation
        self.group = group_named(group_name)
        self.rank, self.size = self.group.rank(), self.group.size()
        self.step = 0
        hooks.announce_group(self.group)

    @cached_property
    def backends(self) -> dict[str, str]:
        """The name of the group's backend for each type of device."""
        return dict(each.split(":") for each in dist.get_backend_config(self.group).split(","))

    def connect(self, device: torch.device) -> None:
        """Part of step 0, for all ranks.

        NCCL connects a group during its first call, in which every rank must take part. In a step
        of the ring, some may have nothing to send or receive.
        """
        devices = _connected.setdefault(self.group, set())
        if device not in devices:
            if self.size > 1 and self.backends.get(device.type, "gloo") != "gloo":
                self._run_collective("all_reduce", dist.all_reduce, torch.zeros(1, device=device))
            devices.add(device)

    def peer(self, distance: int) -> int:
        """The rank that many places further round the ring."""
        return (self.rank + distance) % self.size

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.group, rank)

    @contextmanager
    def exchanging(
        self, sends: Sequence[Message], receives: Sequence[Message], tag: int = _DATA_TAG
    ) -> Iterator[None]:
        """The messages travel while the block runs, and have arrived when it ends."""
        if tag == _DATA_TAG and (sends or receives):
            self.step += 1
        messages = [("recv", *each) for each in receives] + [("send", *each) for each in sends]
        # One by one, a failure names its peer. NCCL would deadlock unless they start together.
        on_cpu = all(tensor.is_cpu for _, _, tensor in messages)
        batches = [[message] for message in messages] if on_cpu else [messages]
        transfers = [self._start_messages(batch, tag) for batch in batches]
        try:
            yield
        finally:
            self._finish(transfers)

    @contextmanager
    def rotating(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Passes `tensors` to the next rank. Gives buffers that the previous rank's will fill."""
        arriving = [torch.empty_like(tensor) for tensor in tensors]
        sends = [(self.peer(1), tensor) for tensor in tensors]
        with self.exchanging(sends, [(self.peer(-1), tensor) for tensor in arriving]):
            yield arriving

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, stacked."""
        parts = part.new_empty((self.size, *part.shape))
        self._collective("all_gather", _all_gather, _bytes(parts), _bytes(part))
        return parts

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        """The sum of every rank's `parts[self.rank]`."""
        total = parts.new_empty(parts.shape[1:])
        self._collective("reduce_scatter", _reduce_scatter, total.view(-1), _flat(parts))
        return total

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Every rank's `parts[self.rank]`, stacked."""
        received = parts.new_empty(parts.shape)
        self._collective("all_to_all", dist.all_to_all_single, received.view(-1), _flat(parts))
        return received

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        self._collective("all_reduce", partial(dist.all_reduce, op=op), result)
        return result

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's `tensor`."""
        result = tensor.clone(memory_format=torch.contiguous_format)
        self._collective("broadcast", partial(dist.broadcast, group_src=0), result)
        return result

    def _collective(self, kind: str, function: Callable[..., Any], *tensors: Tensor) -> None:
        self.step += 1
        self._run_collective(kind, function, *tensors)

    def _run_collective(self, kind: str, function: Callable[..., Any], *tensors: Tensor) -> None:
        event = self._event(kind, None, tensors[-1])
        transfer = _start([event], lambda: [function(*tensors, group=self.group, async_op=True)])
        self._finish([transfer])

    def _start_messages(self, messages: Sequence[tuple[str, int, Tensor]], tag: int) -> _Transfer:
        functions: dict[str, Any] = {"send": dist.isend, "recv": dist.irecv}
        calls = [
            dist.P2POp(functions[kind], tensor, group=self.group, tag=tag, group_peer=peer)
            for kind, peer, tensor in messages
        ]
        events = [self._event(kind, self.global_rank(peer), data) for kind, peer, data in messages]
        device = messages[0][2].device
        is_gloo = self.backends.get(device.type) == "gloo"
        if is_gloo and device.type != "cpu":
            raise RuntimeError(
                f"{self.operation} got tensors on {device.type}, which gloo cannot send: "
                'create the group with "cpu:gloo,cuda:nccl"'
            )
        transfer = _start(events, partial(dist.batch_isend_irecv, calls))
        if is_gloo:
            transfer.timeout = gloo_timeout(self.group)
        return transfer

    def _event(self, kind: str, peer: int | None, data: Tensor) -> hooks.CollectiveEvent:
        name = self.group.group_name
        return hooks.CollectiveEvent(self.operation, self.step, kind, peer, data.nbytes, name)

    def _finish(self, transfers: Sequence[_Transfer]) -> None:
        """Waits for all even if one fails, so that living peers are not left to blame this rank."""
        since = time.perf_counter()
        errors = [error for each in transfers if (error := _wait(each, since)) is not None]
        if errors:
            raise errors[0]


def _start(events: list[hooks.CollectiveEvent], start: Callable[[], Any]) -> _Transfer:
    for event in events:
        hooks.announce(hooks.start_hooks, event)
    transfer = _Transfer(events)
    try:
        transfer.works = start()
    except RuntimeError as failure:
        transfer.failure = failure
    return transfer


def _time_left(transfer: _Transfer, since: float) -> timedelta:
    """A step has one timeout, however many messages it waits for."""
    if transfer.timeout is None:
        return _BACKENDS_OWN_TIMEOUT
    return max(transfer.timeout - timedelta(seconds=time.perf_counter() - since), _LEAST_TIMEOUT)


def _wait(transfer: _Transfer, since: float) -> RuntimeError | None:
    try:
        for work in transfer.works:
            work.wait(_time_left(transfer, since))
    except RuntimeError as failure:
        transfer.failure = failure
    error = transfer.failure
    if error is not None and is_about_a_peer(error):
        first = transfer.events[0]
        is_one_peer = all(event.peer == first.peer for event in transfer.events)
        error = peer_error(error, first.operation, first.step, first.peer if is_one_peer else None)
    duration = time.perf_counter() - transfer.started
    for event in transfer.events if hooks.end_hooks else ():
        hooks.announce(hooks.end_hooks, replace(event, duration=duration, error=error))
    return error


def _flat(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1)


def _bytes(tensor: Tensor) -> Tensor:
    """Backends know fewer dtypes than torch. A lone element needs its stride spelt out."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


# torch 2.13 renames these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
