"""Peak memory by length. Each call runs in a new process, which has nothing cached."""

import multiprocessing
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

import sdpa
from bench.measure import peak_memory
from bench.peers import PEERS, Unsupported
from bench.speed import Record
from bench.workload import Workload

TOO_LARGE = "would not fit"


def available_bytes() -> int:
    found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    assert found is not None
    limits = [int(found[1]) * 1024]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's, in cgroup 2 and 1.
        file = Path("/sys/fs/cgroup", name)
        if file.exists() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def _peak(name: str, workload: Workload, threads: int) -> int:
    """Of setting up and making one call: results and scratch memory count, inputs do not."""
    torch.set_num_threads(threads)
    peer, inputs = PEERS[name], workload.inputs()
    # Loading the library, starting its threads and compiling are not attention's memory.
    warm_up = workload if peer.compiles else workload.shrunk()
    with sdpa.backend("cpu"):
        peer.prepare(warm_up, warm_up.inputs())()
        return peak_memory(lambda: peer.prepare(workload, inputs)())


def _peak_in_new_process(name: str, workload: Workload) -> int:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_peak, name, workload, torch.get_num_threads()).result()


def by_length(workloads: Iterable[Workload], peers: Sequence[str], budget: int) -> Iterator[Record]:
    """A record for each workload, from short to long.

    A peer stops where its last peak, grown with the square of the length, is over `budget` bytes.
    """
    absent: dict[str, str] = {}
    bytes_per_score = dict.fromkeys(peers, 0.0)
    for workload in workloads:
        peaks, scores = {}, workload.rows * workload.keys
        for name in peers:
            if bytes_per_score[name] * scores > budget:
                absent[name] = TOO_LARGE
            if name in absent:
                continue
            try:
                peaks[name] = _peak_in_new_process(name, workload)
                bytes_per_score[name] = peaks[name] / scores
            except Unsupported as reason:
                absent[name] = str(reason)
        yield {"workload": asdict(workload), "bytes": peaks, "absent": dict(absent)}
