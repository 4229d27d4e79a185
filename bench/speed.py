"""Times the peers on one workload, after checking that they agree."""

import math
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import sdpa
from bench.limits import Limit
from bench.measure import take_turns
from bench.peers import BASELINE, OURS, PEERS, Unsupported
from bench.workload import Inputs, Step, Workload

Record = dict[str, Any]

# The largest distance from PyTorch's result, as a share of its norm.
TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 2.5e-2}


def distance(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = ((a.float(), b.float()) for a, b in zip(results, expected, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


def _checked_steps(
    workload: Workload, inputs: Inputs, peers: Sequence[str]
) -> tuple[dict[str, Step], dict[str, str]]:
    """The steps of the peers that agree with PyTorch, and why each other peer sits out."""
    steps, absent = {}, {}
    repeatable = replace(workload, dropout_p=0.0)  # Each library drops other weights.
    expected = PEERS[BASELINE].prepare(repeatable, inputs)()
    for name in peers:
        try:
            step = PEERS[name].prepare(repeatable, inputs)
        except Unsupported as reason:
            absent[name] = str(reason)
            continue
        apart = 0.0 if name == BASELINE else distance(step(), expected)
        if apart <= TOLERANCES[workload.dtype]:
            steps[name] = PEERS[name].prepare(workload, inputs) if workload.dropout_p else step
        elif name == OURS:
            raise RuntimeError(f"{workload}: the result differs from PyTorch's by {apart:.1e}")
        else:
            absent[name] = f"differs by {apart:.0e}"
    return steps, absent


def _other_threads_run() -> bool:
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread has just ended.
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and int(task.name) != threading.get_native_id():
                return True
    return False


def _rest() -> None:
    """Waits for idle workers to stop spinning, which would take cores from the next turn."""
    deadline = time.perf_counter() + 0.5
    while _other_threads_run():
        if time.perf_counter() > deadline:
            warnings.warn("Worker threads keep spinning, so timings are unfair.", stacklevel=1)
            return
        time.sleep(0.001)


def _repeat(call: Callable[[], object], count: int) -> None:
    for _ in range(count):
        call()


def time_in_turns(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Seconds per call in each turn. Fast calls repeat, so that waking workers counts little."""
    turn = seconds / 20
    counts = dict.fromkeys(calls, 1)

    def rounds(**duration: Any) -> dict[str, list[float]]:
        contenders: dict[str, Callable[[], object]] = {}
        for name, call in calls.items():
            contenders[name] = partial(_repeat, call, counts[name])
            contenders[f"rest after {name}"] = _rest
        _rest()
        samples = take_turns(contenders, warm_up=False, **duration)
        return {name: [sample / counts[name] for sample in samples[name]] for name in calls}

    # A lone tiny call mostly measures waking up, so its count takes a second try.
    for _ in range(2):
        first = rounds(rounds=1)
        counts = {name: max(math.ceil(turn / first[name][0]), 1) for name in calls}
        if max(counts.values()) < 20:
            break
    others = rounds(rounds=2, seconds=seconds)
    return {name: first[name] + others[name] for name in calls}


def compare(
    workload: Workload, peers: Sequence[str], seconds: float, limit: Limit | None = None
) -> Record:
    """Median seconds per call by peer, and the limit's rate at its fastest in the same turns."""
    probes = {f"probe {i}": probe for i, probe in enumerate(limit.probes if limit else [])}
    with sdpa.backend("cpu"):
        steps, absent = _checked_steps(workload, workload.inputs(), peers)
        samples = time_in_turns({**steps, **probes}, seconds)
    return {
        "workload": asdict(workload),
        "seconds": {name: statistics.median(samples[name]) for name in steps},
        "samples": {name: samples[name] for name in steps},
        "absent": absent,
        "limit": limit and limit.amount / min(min(samples[name]) for name in probes),
    }
