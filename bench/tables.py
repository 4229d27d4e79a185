"""Saved results as Markdown."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from statistics import geometric_mean
from typing import Any

from bench.limits import MIB
from bench.peers import BASELINE, OURS, PEERS
from bench.speed import Record
from bench.workload import Workload

SHAPE = "Batch x heads x length x dim"


def speed_up(record: Record, over: str = BASELINE) -> float:
    return record["seconds"][over] / record["seconds"][OURS]


def rate(record: Record, peer: str) -> float:
    """Bytes per second in decode and operations per second otherwise, like the record's limit."""
    workload = Workload(**record["workload"])
    return (workload.kv_bytes if workload.cached else workload.flops) / record["seconds"][peer]


def peers_in(records: Sequence[Record], measured: str = "seconds") -> list[str]:
    return [name for name in PEERS if any(name in record[measured] for record in records)]


def machine_line(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    isas = f"sdpa on {machine['isa']}, PyTorch on {machine['pytorch_isa'].lower()}"
    return f"{machine['cpu']}, {machine['threads']} threads; {isas}; {versions}."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if column < text_columns else "---:" for column in range(len(header))]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _beside_peers(records: Sequence[Record], unit: str, limit: str) -> str:
    others = peers_in(records)[1:]
    header = [SHAPE, f"sdpa, {unit}", f"{limit}, {unit}", "Share"]
    header += [f"Over {PEERS[name].label}" for name in others]
    rows = [
        [
            str(Workload(**record["workload"])),
            f"{rate(record, OURS) / 1e9:.0f}",
            f"{record['limit'] / 1e9:.0f}",
            f"{rate(record, OURS) / record['limit']:.0%}",
            *(record["absent"].get(name) or f"{speed_up(record, name):.2f}x" for name in others),
        ]
        for record in records
    ]
    return _table(header, rows)


def _memory(records: Sequence[Record]) -> str:
    names = peers_in(records, "bytes")
    rows = [
        [
            str(Workload(**record["workload"])),
            *(
                record["absent"].get(name) or f"{record['bytes'][name] / MIB:,.1f}"
                for name in names
            ),
        ]
        for record in records
    ]
    return _table([SHAPE, *(f"{PEERS[name].label}, MiB" for name in names)], rows)


def _suite(records: Sequence[Record]) -> str:
    summary = []
    for group, members in groupby(records, itemgetter("group")):
        ratios = [speed_up(record) for record in members]
        figures = geometric_mean(ratios), min(ratios), max(ratios)
        summary.append([group, *(f"{figure:.2f}x" for figure in figures)])
    rows = [
        [
            record["group"],
            record["name"],
            str(Workload(**record["workload"])),
            *(_duration(record["seconds"][name]) for name in (BASELINE, OURS)),
            f"{speed_up(record):.2f}x",
        ]
        for record in records
    ]
    details = _table(["Group", "Workload", SHAPE, "PyTorch", "sdpa", "Speed-up"], rows, 3)
    return f"{details}\n{_table(['Group', 'Geometric mean', 'Worst', 'Best'], summary)}"


def _functions(records: Sequence[Record]) -> str:
    rows = [
        [
            record["name"],
            str(Workload(**record["workload"])),
            _duration(record["seconds"][OURS]),
            *(
                f"{speed_up(record, name):.2f}x" if name in record["seconds"] else "none"
                for name in ("flex", BASELINE)
            ),
        ]
        for record in records
    ]
    return _table(["Function", SHAPE, "sdpa", "Over FlexAttention", "Over a dense mask"], rows, 2)


def section(part: str, result: dict[str, Any]) -> str:
    records = result["records"]
    match part:
        case "suite" | "avx2":
            body = _suite(records)
        case "functions":
            body = _functions(records)
        case "memory":
            body = _memory(records)
        case "decode":
            body = _beside_peers(records, "GB/s", "Read bandwidth")
        case _:
            body = _beside_peers(records, "GFLOP/s", "Float32 FMA peak")
    return f"## {part}\n\n{machine_line(result['machine'])}\n\n{body}"
