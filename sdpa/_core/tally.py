"""Counts which backend serves which calls, for the table of `python -m sdpa run`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sdpa._compat.compiler import is_fake, run_while_tracing
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem

# Nothing is counted while this is None.
current: "Tally | None" = None


class Kind(NamedTuple):
    """Calls that share a line of the table."""

    backend: str
    description: str
    reason: str


@dataclass
class _Span:
    least: int
    most: int

    def include(self, length: int) -> None:
        self.least, self.most = min(self.least, length), max(self.most, length)

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}-{self.most}"


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._calls: dict[Kind, int] = {}
        self._lengths: dict[Kind, tuple[_Span, _Span]] = {}
        self._compiled: dict[Kind, None] = {}  # an ordered set

    @contextmanager
    def counting(self, kind: Kind, query: Tensor, key: Tensor) -> Iterator[None]:
        """Counts a call once it succeeds, but not those that it makes itself."""
        is_inner = getattr(self._thread, "is_in_call", False)
        self._thread.is_in_call = True
        try:
            yield
        finally:
            self._thread.is_in_call = is_inner
        if is_inner:
            return
        if is_fake(query):
            self.add_compiled(kind)
            return
        with self._lock:
            self._calls[kind] = self._calls.get(kind, 0) + 1
            if not (query.is_nested or key.is_nested) and min(query.dim(), key.dim()) > 1:
                rows, keys = int(query.shape[-2]), int(key.shape[-2])
                spans = self._lengths.setdefault(kind, (_Span(rows, rows), _Span(keys, keys)))
                spans[0].include(rows)
                spans[1].include(keys)

    def add_compiled(self, kind: Kind) -> None:
        with self._lock:
            self._compiled[kind] = None

    def table(self) -> str:
        with self._lock:
            lines = [
                _line(kind, str(calls), *map(str, self._lengths.get(kind, "--")))
                for kind, calls in sorted(self._calls.items(), key=lambda item: -item[1])
            ]
            lines += [_line(kind, "compiled", "-", "-") for kind in self._compiled]
        if not lines:
            return "sdpa: no attention call reached this library"
        lines.insert(0, ("backend", "calls", "rows", "keys", "call", "why"))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join(["sdpa: attention calls", *padded])


def _line(kind: Kind, *counts: str) -> tuple[str, ...]:
    return kind.backend, *counts, kind.description, kind.reason


def counting(kind: Callable[[], Kind], query: Tensor, key: Tensor) -> AbstractContextManager[None]:
    """Finding a call's kind takes time, so it is asked for only while counting."""
    return nullcontext() if current is None else current.counting(kind(), query, key)


@run_while_tracing
def add_compiled(backend: str, description: str, reason: str) -> None:
    """Dynamo runs this while it traces, and leaves it out of the compiled code."""
    if current is not None:
        current.add_compiled(Kind(backend, description, reason))


def describe(problem: Problem) -> str:
    """The device, the dtype and the features in use."""
    is_causal = problem.window_left == UNBOUNDED and problem.window_right == 0
    has_window = problem.window_left != UNBOUNDED or problem.window_right != UNBOUNDED
    features = (
        ("causal" if is_causal else "window", has_window),
        ("mask", problem.mask is not None),
        ("block mask", problem.block_mask is not None),
        ("score_mod", problem.score_mod is not None),
        ("softcap", problem.softcap),
        ("alibi", problem.alibi_slopes is not None),
        ("sinks", problem.sinks is not None),
        ("dropout", problem.dropout_p),
        ("varlen" if problem.cu_seqlens_q is not None else "cache", problem.has_sequences()),
        (str(problem.key.dtype).removeprefix("torch.") + " keys", problem.has_scales()),
        ("grad", problem.needs_grad()),
    )
    tensors = f"{problem.query.device.type} {str(problem.query.dtype).removeprefix('torch.')}"
    return ", ".join([tensors, *[name for name, is_used in features if is_used]])
