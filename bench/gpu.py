"""The GPU backends beside PyTorch's flash and cuDNN kernels: `python -m bench.gpu`.

Contenders take turns. A figure is the wall time of a burst of eager calls, launch costs included.
"""

import argparse
import itertools
import json
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa
from bench.measure import median_seconds

Attention = Callable[..., Tensor]
_TORCH: Attention = torch.nn.functional.scaled_dot_product_attention
_OURS: Attention = sdpa.scaled_dot_product_attention

BASELINE = "flash"
CONTENDERS: dict[str, tuple[Attention, Callable[[], AbstractContextManager]]] = {
    BASELINE: (_TORCH, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
    "cudnn": (_TORCH, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)),
    "cuda": (_OURS, partial(sdpa.backend, "cuda")),
    "triton": (_OURS, partial(sdpa.backend, "triton")),
}
AIM = 1.0  # For the CUDA kernels, forward and backward, as a multiple of the baseline.
CALLS_PER_BURST = 5
# Of the baseline's largest magnitude. A contender further off than this is not timed.
TOLERANCE = 0.05
WRONG, FAILED = f"disagrees with {BASELINE}", "FAILED"
# So small that the GPU is never behind, and so many that waiting for the last one does not count.
HOST_CALLS_PER_BURST = 200


@dataclass(frozen=True)
class Case:
    mode: str  # forward, backward or decode
    batch: int
    heads: int
    kv_heads: int
    keys: int
    dim: int
    causal: bool

    def __str__(self) -> str:
        shape = f"{self.batch} x {self.heads}/{self.kv_heads} x {self.keys} x {self.dim}"
        return f"{self.mode} {shape}{' causal' * self.causal}"


def cases() -> list[Case]:
    """Training shapes hold 16,384 tokens of width 2,048, as in the FlashAttention-2 paper."""
    grid = itertools.product(("forward", "backward"), (64, 128), (False, True), (1024, 4096, 16384))
    training = [
        Case(mode, 16384 // length, 2048 // dim, 2048 // dim, length, dim, causal)
        for mode, dim, causal, length in grid
    ]
    caches = (1, 65536), (16, 8192), (128, 2048)
    return [*training, *(Case("decode", batch, 32, 8, keys, 128, False) for batch, keys in caches)]


def host_cases() -> list[Case]:
    training = [Case(mode, 1, 2, 2, 128, 64, True) for mode in ("forward", "backward")]
    return [*training, Case("decode", 1, 8, 2, 128, 64, False)]


def prepare(case: Case, name: str, inputs: list[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    attention, forced = CONTENDERS[name]

    def forward() -> tuple[Tensor, ...]:
        with forced():
            grouped = case.heads != case.kv_heads
            return (attention(*inputs, is_causal=case.causal, enable_gqa=grouped),)

    if case.mode != "backward":
        return forward
    return partial(torch.autograd.grad, forward(), inputs, inputs[0].detach(), retain_graph=True)


def measure(case: Case, device: str, calls: int) -> tuple[dict[str, float], dict[str, str]]:
    """Seconds per call of each contender that ran, and why each other did not."""
    torch.manual_seed(0)
    rows = 1 if case.mode == "decode" else case.keys
    inputs = [
        torch.randn(case.batch, length, heads, case.dim, dtype=torch.bfloat16, device=device)
        .transpose(1, 2)
        .requires_grad_(case.mode == "backward")
        for length, heads in ((rows, case.heads), *[(case.keys, case.kv_heads)] * 2)
    ]

    def burst(step: Callable[[], object]) -> None:
        for _ in range(calls):
            step()
        torch.get_device_module(device).synchronize()

    wanted, bursts, absent = None, {}, {}
    for name in CONTENDERS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # PyTorch's list of what it ruled out.
                step = prepare(case, name, inputs)
                results = step()
            wanted = wanted or results  # The first that runs: the baseline, unless it fails.
            pairs = zip(results, wanted, strict=True)
            agrees = all((a - b).abs().max() <= TOLERANCE * b.abs().max() for a, b in pairs)
        except Exception as error:  # The others are still worth timing.
            absent[name] = _why_absent(name, error)
            continue
        if agrees:
            bursts[name] = partial(burst, step)
        else:
            absent[name] = WRONG
    seconds = median_seconds(bursts, rounds=5)
    return {name: time / calls for name, time in seconds.items()}, absent


def _why_absent(name: str, error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    is_declined = name == "cudnn" or "cannot serve" in line
    return line if is_declined else f"{FAILED}: {type(error).__name__}: {line}"


def host_report(device: str) -> Iterator[dict]:
    """Prints the host's time for a call, and yields each case's record."""
    for case in host_cases():
        seconds, absent = measure(case, device, HOST_CALLS_PER_BURST)
        yield asdict(case) | {"seconds": seconds, "absent": absent}
        times = [f"{name} {time * 1e6:.0f}" for name, time in seconds.items()]
        print(f"{case.mode}, microseconds a call: {', '.join(times)}", flush=True)


def report(chosen: list[Case], device: str) -> Iterator[dict]:
    """Prints a Markdown table as it measures, and yields each case's record."""
    others = [name for name in CONTENDERS if name != BASELINE]
    print(f"Speed as a multiple of {BASELINE}'s, in bfloat16.\n")
    print(f"| batch x heads/kv heads x keys x dim | {BASELINE}, ms | {' | '.join(others)} |")
    print("| --- " * (2 + len(others)) + "|")
    speedups: dict[tuple[str, str, int], list[float]] = {}
    notes: dict[str, None] = {}  # An ordered set.
    for case in chosen:
        seconds, absent = measure(case, device, CALLS_PER_BURST)
        yield asdict(case) | {"seconds": seconds, "absent": absent}
        baseline = seconds.get(BASELINE, math.nan)
        ratios = {name: baseline / seconds[name] for name in others if name in seconds}
        for name, ratio in ratios.items() if BASELINE in seconds else ():
            speedups.setdefault((name, case.mode, case.dim), []).append(ratio)
        notes |= dict.fromkeys(f"{name}: {reason}" for name, reason in absent.items())
        cells = [f"{ratios[name]:.2f}" if name in ratios else "-" for name in others]
        print(f"| {case} | {baseline * 1e3:.3f} | {' | '.join(cells)} |", flush=True)
    print()
    for (name, mode, dim), found in sorted(speedups.items()):
        mean = statistics.geometric_mean(found)
        summary = f"{name} {mode}, dim {dim}: geometric mean {mean:.2f}, least {min(found):.2f}"
        if name == "cuda" and mode != "decode":
            summary += f"; the aim of {AIM} is {'met' if mean >= AIM else 'MISSED'}"
        print(summary)
    print(*notes, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to save every figure")
    parser.add_argument("--host-time", action="store_true", help="time tiny calls instead")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "bench.gpu needs a GPU, and PyTorch finds none\n")
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(f"{machine['gpu']}, torch {machine['torch']}")
    records = []
    for record in host_report("cuda") if options.host_time else report(cases(), "cuda"):
        records.append(record)
        if options.json:  # After every case, in case time runs out.
            options.json.write_text(json.dumps(machine | {"cases": records}, indent=1))
    absences = {pair for record in records for pair in record["absent"].items()}
    if faults := [f"{name}: {why}\n" for name, why in absences if why.startswith((WRONG, FAILED))]:
        parser.exit(1, "".join(sorted(faults)))


if __name__ == "__main__":
    main()
