"""Probes of the machine's limits. They take turns with each workload, since clocks drift."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

MIB = 1 << 20


class Limit(NamedTuple):
    """The limit is `amount` (operations or bytes) over the time of the fastest probe."""

    amount: int
    probes: list[Callable[[], int]]


@cache
def _library() -> ctypes.CDLL:
    native = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
    flags = f"-std=c++17 -O2 {native} -ffp-contract=fast -Wall -Wextra -shared -fPIC -pthread"
    command = shlex.split(f"{os.environ.get('CXX', 'c++')} {flags}")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/limits.so"
        subprocess.run([*command, Path(__file__).with_suffix(".cpp"), "-o", built], check=True)
        library = ctypes.CDLL(built)
    integer = ctypes.c_int64
    library.run_multiply_adds.argtypes = [integer, integer]
    library.run_reads.argtypes = [integer, ctypes.c_void_p, integer, integer, integer]
    library.run_multiply_adds.restype = library.run_reads.restype = integer
    return library


def fma_peak(tasks_per_thread: int = 256) -> Limit:
    """Float32 multiply-adds on registers, at the widest vector size."""
    threads = torch.get_num_threads()
    probe = partial(_library().run_multiply_adds, threads, threads * tasks_per_thread)
    return Limit(probe(), [probe])


def read_bandwidth(size: int) -> Limit:
    """Reads of about `size` bytes, in one or more streams, with and without prefetching."""
    words = torch.ones(max(size // (2 * MIB), 1) * 2 * MIB // 8, dtype=torch.int64)
    threads = torch.get_num_threads()

    def read(streams: int, ahead: int) -> int:
        return _library().run_reads(threads, words.data_ptr(), words.nbytes, streams, ahead)

    patterns = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 2048)]
    return Limit(words.nbytes, [partial(read, *pattern) for pattern in patterns])


def bytes_beyond_cache() -> int:
    """A size of which the last-level cache holds a sixteenth at most, up to 2 GiB."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(file.read_text().strip("K\n")) * 1024 for file in files), default=0)
    return min(max(16 * largest, 512 * MIB), 2048 * MIB)
