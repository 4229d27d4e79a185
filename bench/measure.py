"""How every benchmark measures time and memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Contenders = Mapping[str, Callable[[], object]]


def take_turns(
    contenders: Contenders, *, rounds: int = 3, seconds: float = 0.0, warm_up: bool = True
) -> dict[str, list[float]]:
    """Each contender's seconds per call, over at least `rounds` rounds and `seconds` in all.

    Contenders alternate, and each round reverses their order, so that drift slows them alike.
    """
    order = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in order}
    for name in order if warm_up else ():
        contenders[name]()
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < rounds or time.perf_counter() < deadline:
        for name in order:
            start = time.perf_counter()
            contenders[name]()
            samples[name].append(time.perf_counter() - start)
        order.reverse()
    return samples


def median_seconds(
    contenders: Contenders, *, rounds: int = 3, seconds: float = 0.0, warm_up: bool = True
) -> dict[str, float]:
    """The medians of `take_turns`."""
    samples = take_turns(contenders, rounds=rounds, seconds=seconds, warm_up=warm_up)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_memory(work: Callable[[], object]) -> int:
    """By how many bytes this process's resident memory peaks above its level before `work`.

    Unlike an allocator's count, this sees every library's scratch memory. It needs Linux and glibc.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed pages that stay resident would hide new use.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_bytes("VmRSS")
    work()
    return max(_status_bytes("VmHWM") - before, 0)


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024
