"""Saved results as plots, each in SVG and PNG."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench.limits import MIB
from bench.memory import TOO_LARGE
from bench.peers import BASELINE, OURS, PEERS
from bench.speed import Record
from bench.tables import machine_line, peers_in, rate
from bench.workload import Workload

# Okabe and Ito's colors, and a marker each, so that no reader depends on hue.
COLORS = dict(zip(PEERS, ["#0072B2", "#D55E00", "#E69F00", "#009E73", "#CC79A7"], strict=True))
MARKERS = dict(zip(PEERS, "osD^v", strict=True))
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.hashsalt": "sdpa",  # The same results give the same file.
}
AXES = {"length": ("rows", "Tokens"), "dim": ("dim", "Head dim"), "dtype": ("dtype", "")}

Value = Callable[[Record, str], float]


def _share(record: Record, peer: str) -> float:
    return rate(record, peer) / record["limit"]


def _ratio(record: Record, peer: str) -> float:
    return rate(record, peer) / rate(record, BASELINE)


def _lines(axes: Axes, records: Sequence[Record], field: str, value: Value, measured: str) -> None:
    for peer in peers_in(records, measured):
        points = [(r["workload"][field], value(r, peer)) for r in records if peer in r[measured]]
        axes.plot(
            *zip(*points, strict=True),
            label=PEERS[peer].label,
            color=COLORS[peer],
            marker=MARKERS[peer],
            linewidth=2.4 if peer == OURS else 1.2,
            zorder=3 if peer == OURS else 2,
        )
    ticks = [record["workload"][field] for record in records]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in ticks])
    axes.minorticks_off()


def _bars(axes: Axes, records: Sequence[Record], labels: Sequence[str], value: Value) -> None:
    peers = peers_in(records)
    width = 0.8 / len(peers)
    for slot, peer in enumerate(peers):
        offset = (slot + 0.5) * width - 0.4
        bars = [(i + offset, value(r, peer)) for i, r in enumerate(records) if peer in r["seconds"]]
        places, heights = zip(*bars, strict=True)
        axes.bar(places, heights, width, label=PEERS[peer].label, color=COLORS[peer])
    axes.set_xticks(range(len(records)), labels)


def _panel(records: Sequence[Record], training: bool, causal: bool) -> tuple[str, list[Record]]:
    wanted = {"training": training, "causal": causal}
    title = ("Causal " if causal else "Full ") + ("training" if training else "forward")
    return title, [record for record in records if wanted.items() <= record["workload"].items()]


def _sweep(part: str, records: Sequence[Record]) -> Figure:
    field, axis_label = AXES[part]
    figure = Figure((11, 5.4), layout="constrained")
    grid = figure.subplots(2, 4, sharey="row")
    for column, (training, causal) in zip(grid.T, product([False, True], repeat=2), strict=True):
        title, chosen = _panel(records, training, causal)
        for axes, value in zip(column, (_ratio, _share), strict=True):
            if part == "dtype":
                _bars(axes, chosen, [record["workload"][field] for record in chosen], value)
            else:
                _lines(axes, chosen, field, value, "seconds")
        column[0].set_title(title)
        column[1].set_xlabel(axis_label)
    grid[0, 0].set(ylabel="Speed as a ratio to PyTorch's", ylim=0)
    grid[1, 0].set(ylabel="Share of the float32 FMA peak", ylim=0)
    grid[1, 0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _headline(records: Sequence[Record]) -> Figure:
    figure = Figure((8, 3), layout="constrained")
    row = figure.subplots(1, 3, sharey=True)
    peak = median(record["limit"] for record in records) / 1e9
    for axes, kind in zip(row, [(False, False), (False, True), (True, True)], strict=True):
        title, chosen = _panel(records, *kind)
        _lines(axes, chosen, "rows", lambda record, peer: rate(record, peer) / 1e9, "seconds")
        axes.axhline(peak, color="0.4", linestyle="--", linewidth=1, label="FMA peak")
        axes.set(title=title, xlabel="Tokens")
    shape = records[0]["workload"]
    row[0].set(ylabel=f"GFLOP/s ({shape['dtype']}, head dim {shape['dim']})", ylim=(0, 1.05 * peak))
    return figure


def _decode(records: Sequence[Record]) -> Figure:
    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    workloads = [Workload(**record["workload"]) for record in records]
    labels = [
        f"{w.heads} heads over {w.kv_heads}, dim {w.dim}\n{w.keys:,} keys, {w.dtype}"
        for w in workloads
    ]
    _bars(axes, records, labels, _share)
    axes.axhline(1, color="0.4", linestyle="--", linewidth=1)
    bandwidth = median(record["limit"] for record in records) / 1e9
    axes.set(title="Decode", ylabel=f"Share of read bandwidth ({bandwidth:.0f} GB/s)")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _memory(records: Sequence[Record]) -> Figure:
    figure = Figure((8, 3.2), layout="constrained")
    groups = list(dict.fromkeys(record["group"] for record in records))
    row = figure.subplots(1, len(groups), sharey=True)
    for axes, group in zip(row, groups, strict=True):
        chosen = [record for record in records if record["group"] == group]
        _lines(axes, chosen, "rows", lambda record, peer: record["bytes"][peer] / MIB, "bytes")
        axes.set(title=group.capitalize(), xlabel="Tokens", yscale="log")
        stopped = [peer for peer, reason in chosen[-1]["absent"].items() if reason == TOO_LARGE]
        note = "\n".join(f"{PEERS[peer].label} {TOO_LARGE}" for peer in stopped)
        axes.text(1, 1, note, transform=axes.transAxes, ha="right", va="top", fontsize=8)
    row[0].set_ylabel("Peak MiB beyond the inputs")
    row[0].yaxis.set_major_formatter("{x:,g}")
    row[0].set_ylim(top=4 * row[0].get_ylim()[1])  # Room for the notes.
    return figure


def _save(figure: Figure, machine: dict[str, Any], path: Path) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels))
    figure.supxlabel(machine_line(machine), fontsize=7, color="0.4")
    figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
    figure.savefig(path.with_suffix(".png"), dpi=150)


def draw(results: dict[str, dict[str, Any]], folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for part, result in results.items():
            records, figures = result["records"], {}
            if part in AXES:
                figures[part] = _sweep(part, records)
            if part == "length":
                figures["headline"] = _headline(records)
            if part == "decode":
                figures[part] = _decode(records)
            if part == "memory":
                figures[part] = _memory(records)
            for name, figure in figures.items():
                _save(figure, result["machine"], folder / name)
