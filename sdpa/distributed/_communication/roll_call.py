"""Step 0 of every operation: each rank tells every other what it is about to do.

A backend given buffers of different sizes hangs, aborts or returns garbage. The roll call's
messages have one size whatever the call, and go peer to peer, so an absent rank is named too.
"""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist
from torch import Tensor

from sdpa.distributed._communication.channel import ROLL_CALL_TAG, Channel
from sdpa.distributed._communication.errors import RankMismatchError

_MESSAGE_BYTES = 2048
_LONGEST_TERM = 64
_LONGEST_REFUSAL = 160  # JSON may spend six bytes on a character.

Terms = dict[str, str]


def open_channel(operation: str, group_name: str, device: torch.device, **terms: object) -> Channel:
    """A channel on which every rank has called `operation` with equal `terms`.

    Tensors among the terms are compared by shape and dtype.
    """
    channel = Channel(operation, group_name)
    if _is_wanted(channel, device):
        terms = {"operation": operation, "device": device.type, **terms}
        own = {name: _describe(term) for name, term in terms.items()}
        answers = _call_roll(channel, device, own)
        if any(answer != own for answer in answers.values()):
            raise RankMismatchError(f"{operation}: {_differences(answers)}")
    channel.connect(device)
    return channel


@contextmanager
def refusing_together(operation: str, group_name: str, tensor: object) -> Iterator[None]:
    """If the block rejects its arguments, answers the roll call so that no peer waits for it."""
    try:
        yield
    except RuntimeError as refusal:
        if not torch.compiler.is_compiling():
            _send_refusal(Channel(operation, group_name), tensor, refusal)
        raise


def by_value(tensor: Tensor | None) -> object:
    """A term that also compares a small tensor's values, where reading them needs no sync."""
    if tensor is None or not tensor.is_cpu:
        return tensor
    return f"{_describe(tensor)}, checksum {zlib.crc32(repr(tensor.tolist()).encode()):08x}"


def _send_refusal(channel: Channel, tensor: object, refusal: RuntimeError) -> None:
    is_real = isinstance(tensor, Tensor) and not tensor.is_meta
    device = tensor.device if is_real else torch.device("cpu")  # type: ignore[attr-defined]
    if device.type in _device_types(channel) and _is_wanted(channel, device):
        with suppress(dist.DistError):  # The refusal is the more useful error.
            _call_roll(channel, device, {"refusal": str(refusal)[:_LONGEST_REFUSAL]})


def _is_wanted(channel: Channel, device: torch.device) -> bool:
    if channel.size == 1 or os.environ.get("SDPA_ROLL_CALL") == "0":
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _device_types(channel: Channel) -> set[str]:
    return set(channel.backends)


def _call_roll(channel: Channel, device: torch.device, own: Terms) -> dict[int, Terms]:
    """Every rank's terms, by global rank."""
    if "cpu" in _device_types(channel):
        device = torch.device("cpu")  # Reading the answers from a GPU would synchronise it.
    text = bytearray(json.dumps(own, separators=(",", ":")).encode().ljust(_MESSAGE_BYTES))
    assert len(text) == _MESSAGE_BYTES
    messages = torch.frombuffer(text, dtype=torch.uint8).to(device).repeat(channel.size, 1)
    peers = [channel.peer(distance) for distance in range(1, channel.size)]
    sends = [(peer, messages[channel.rank]) for peer in peers]
    with channel.exchanging(sends, [(peer, messages[peer]) for peer in peers], ROLL_CALL_TAG):
        pass
    rows = messages.cpu().numpy()
    return {channel.global_rank(rank): json.loads(row.tobytes()) for rank, row in enumerate(rows)}


def _describe(term: object) -> str:
    text = f"{tuple(term.shape)} {term.dtype}" if isinstance(term, Tensor) else str(term)
    if len(text) <= _LONGEST_TERM:
        return text
    return f"{text[: _LONGEST_TERM - 11]}...{zlib.crc32(text.encode()):08x}"


def _differences(answers: Mapping[int, Terms]) -> str:
    for rank, answer in answers.items():
        if "refusal" in answer:
            return f"rank {rank} refused its arguments: {answer['refusal']}"
    clauses = []
    for name in dict.fromkeys(name for answer in answers.values() for name in answer):
        ranks_by_value: dict[str | None, list[int]] = {}
        for rank, answer in answers.items():
            ranks_by_value.setdefault(answer.get(name), []).append(rank)
        if len(ranks_by_value) > 1:
            values = [f"{value} on ranks {ranks}" for value, ranks in ranks_by_value.items()]
            clauses.append(f"{name} is {' but '.join(values)}")
            if name == "operation":
                break  # Different operations' terms do not compare.
    return f"all ranks must make the same call, but {'; '.join(clauses)}"
