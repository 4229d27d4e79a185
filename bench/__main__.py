"""Speed and memory beside other attention libraries, and beside the machine's limits.

parts:
  length, dim, dtype  every peer over that axis, and the share of the FMA peak
  decode              one token over a cache far larger than L3, and the share of read bandwidth
  memory              peak memory of one call, up to 65,536 tokens
  suite               model-shaped workloads beside PyTorch
  functions           score functions and block masks, beside FlexAttention and dense masks
  avx2                the suite's forward group, with both libraries held to AVX2
  report              measures nothing: redraws the tables and plots from the saved JSON
"""

import argparse
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from bench import catalog, functions, limits, memory, peers, tables
from bench.speed import Record, compare
from bench.workload import Workload
from sdpa import _C

PARTS = [*catalog.SWEEPS, "decode", "memory", "suite", "functions", "avx2"]
PROGRESS = "{desc:<24}{bar:20} {n}/{total} {elapsed}{postfix}"
# Each library reads its variable once, so the part runs in a process of its own.
HELD_TO_AVX2 = {
    "SDPA_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="all by default")
    add("--groups", nargs="+", choices=catalog.SUITE, default=[*catalog.SUITE], help="of the suite")
    others = [name for name in peers.installed() if name not in (peers.OURS, peers.BASELINE)]
    add("--peers", nargs="*", choices=others, default=others, help="besides PyTorch (default: all)")
    add("--seconds", type=float, help="the least time to spend on a workload (default: 0.4)")
    add("--quick", action="store_true", help="tiny sizes, to check that everything runs")
    add("--out", type=Path, help="default: bench-results, or bench-results/quick")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in (*PARTS, "report")]:
        parser.error(f"a part must be one of {', '.join(PARTS)} or report, got {unknown[0]!r}")
    options.peers = [peers.OURS, peers.BASELINE, *options.peers]
    if options.seconds is None:
        options.seconds = 0.0 if options.quick else 0.4
    options.out = options.out or Path("bench-results", "quick" if options.quick else "")
    return options


def _machine(peer_names: list[str]) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "threads": torch.get_num_threads(),
        "isa": _C.cpu_isa(),
        "pytorch_isa": torch.backends.cpu.get_cpu_capability(),
        "versions": peers.versions(peer_names),
    }


def _measure(part: str, options: argparse.Namespace) -> Iterator[Record]:
    def progress(workloads: Iterable[Workload], title: str = part) -> Iterator[Workload]:
        sized = [workload.shrunk() if options.quick else workload for workload in workloads]
        # With `disable=None`, only a terminal gets the bar.
        with tqdm(desc=title, total=len(sized), bar_format=PROGRESS, disable=None) as bar:
            for workload in sized:
                bar.set_postfix_str(str(workload))
                yield workload
                bar.update()
            bar.set_postfix_str("")

    if part in catalog.SWEEPS:
        limit = limits.fma_peak(1) if options.quick else limits.fma_peak()
        for workload in progress(catalog.SWEEPS[part]):
            yield compare(workload, options.peers, options.seconds, limit)
    elif part == "decode":
        size = 2 * limits.MIB if options.quick else limits.bytes_beyond_cache()
        limit = limits.read_bandwidth(size)
        for workload in progress(catalog.long_decodes(size)):
            yield compare(workload, options.peers, options.seconds, limit)
    elif part == "memory":
        budget = memory.available_bytes() * 3 // 4
        for case, workloads in catalog.MEMORY.items():
            records = memory.by_length(progress(workloads, f"memory {case}"), options.peers, budget)
            yield from ({"group": case, **record} for record in records)
    elif part == "functions":
        variants = list(functions.variants(options.quick))
        for variant in tqdm(variants, part, bar_format=PROGRESS, disable=None):
            yield functions.compare(variant, options.peers, options.seconds)
    else:
        for group in ["forward"] if part == "avx2" else options.groups:
            named = catalog.SUITE[group]
            for workload, name in zip(
                progress(named.values(), f"{part} {group}"), named, strict=True
            ):
                record = compare(workload, [peers.OURS, peers.BASELINE], options.seconds)
                yield {"group": group, "name": name, **record}


def _run(part: str, options: argparse.Namespace) -> None:
    if part == "avx2" and "avx2" not in _C.cpu_isas():
        print("Skipping avx2: this CPU does not have it.", file=sys.stderr)
    elif part == "avx2" and not HELD_TO_AVX2.items() <= os.environ.items():
        arguments = ["avx2", f"--out={options.out}", f"--seconds={options.seconds}"]
        command = [sys.executable, "-m", "bench", *arguments, *["--quick"] * options.quick]
        subprocess.run(
            command, env=os.environ | HELD_TO_AVX2, stdout=subprocess.DEVNULL, check=True
        )
    else:
        start = time.perf_counter()
        records = list(_measure(part, options))
        timed_peers = [] if part in ("suite", "functions", "avx2") else options.peers
        result = {
            "machine": _machine(timed_peers),
            "duration": time.perf_counter() - start,
            "records": records,
        }
        (options.out / f"{part}.json").write_text(json.dumps(result, indent=1))


def main() -> None:
    options = _options()
    parts = [part for part in options.parts or PARTS if part != "report"]
    options.out.mkdir(parents=True, exist_ok=True)
    for part in parts:
        _run(part, options)

    files = {part: options.out / f"{part}.json" for part in PARTS}
    results = {part: json.loads(file.read_text()) for part, file in files.items() if file.exists()}
    sections = {part: tables.section(part, result) for part, result in results.items()}
    (options.out / "report.md").write_text("\n".join(sections.values()))
    print("\n".join(sections[part] for part in parts or PARTS if part in sections))
    if importlib.util.find_spec("matplotlib"):
        from bench import plots

        plots.draw(results, options.out)
    else:
        print("No plots: they need matplotlib.", file=sys.stderr)
    print(f"Results are in {options.out}.")


if __name__ == "__main__":
    main()
