"""The benchmarks run, and their checks and arithmetic are right. Nothing here judges a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from bench import catalog, limits, memory, peers, speed, tables
from bench.workload import Workload
from tests.support.machine import cpu_isas

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

SMALL = Workload(1, 2, 16, 8)


def run_bench(*arguments):
    command = [sys.executable, "-m", "bench", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_parts_write_json_and_tables(tmp_path):
    done = run_bench(
        "length", "decode", "suite", "functions", "--quick", f"--out={tmp_path}", "--peers"
    )
    assert done.returncode == 0, done.stderr
    saved = {file.stem: json.loads(file.read_text())["records"] for file in tmp_path.glob("*.json")}
    assert saved.keys() == {"length", "decode", "suite", "functions"}
    assert len(saved["suite"]) == sum(map(len, catalog.SUITE.values()))
    for record in (record for records in saved.values() for record in records):
        has_peer = record.get("name") != "Causal softcap"  # No mask tensor can stand for it.
        assert record["seconds"].keys() == ({"sdpa", "pytorch"} if has_peer else {"sdpa"})
    assert all(record["limit"] > 0 for record in saved["length"] + saved["decode"])
    assert "Geometric mean" in done.stdout
    assert len(done.stderr.splitlines()) < 10, "a log must get no progress bars"
    assert (tmp_path / "report.md").read_text() in done.stdout


@pytest.mark.slow
def test_avx2_holds_both_libraries(tmp_path):
    if "avx2" not in cpu_isas():
        pytest.skip("needs AVX2")
    done = run_bench("avx2", "--quick", f"--out={tmp_path}")
    assert "sdpa on avx2, PyTorch on avx2" in done.stdout, done.stderr


def halved(workload, inputs):
    step = peers.PEERS["pytorch"].prepare(workload, inputs)
    return lambda: [result / 2 for result in step()]


def test_a_peer_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setitem(peers.PEERS, "wrong", peers.Peer("Wrong", halved))
    record = speed.compare(SMALL, ["sdpa", "pytorch", "wrong"], seconds=0)
    assert record["seconds"].keys() == {"sdpa", "pytorch"}
    assert record["absent"] == {"wrong": "differs by 5e-01"}


def test_our_own_wrong_result_stops_the_run(monkeypatch):
    monkeypatch.setitem(peers.PEERS, "sdpa", peers.Peer("sdpa", halved))
    with pytest.raises(RuntimeError, match="differs from PyTorch's"):
        speed.compare(SMALL, ["sdpa", "pytorch"], seconds=0)


def test_memory_sees_a_score_matrix_and_stops_before_one_that_would_not_fit():
    workloads = [Workload(1, 1, n, 8, training=True, dropout_p=0.1) for n in (1024, 4096)]
    short, long = memory.by_length(workloads, ["sdpa", "pytorch"], budget=60 * limits.MIB)
    assert short["bytes"]["sdpa"] < 4 * 1024**2 <= short["bytes"]["pytorch"]
    assert long["bytes"].keys() == {"sdpa"}
    assert long["absent"] == {"pytorch": "would not fit"}


def test_every_read_pattern_reads_the_whole_buffer():
    limit = limits.read_bandwidth(6 * limits.MIB)
    assert limit.amount == 6 * limits.MIB
    assert {probe() for probe in limit.probes} == {limit.amount // 8}  # Each word holds a one.


def test_flex_gets_the_blocks_that_pytorch_would_build():
    built = create_block_mask(lambda b, h, row, key: key <= row, 1, 1, 384, 384, device="cpu")
    ours = peers._causal_blocks(384)
    assert torch.equal(ours.to_dense(), built.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, built.full_kv_num_blocks)


def test_rates_count_visible_scores_and_cache_bytes():
    def rate(workload):
        return tables.rate({"workload": vars(workload), "seconds": {"sdpa": 2.0}}, "sdpa")

    assert rate(Workload(1, 1, 4, 8)) == 16 * 8 * 4 / 2
    assert rate(Workload(1, 1, 4, 8, causal=True, training=True)) == 10 * 8 * 14 / 2
    assert rate(Workload(1, 4, 1, 8, keys=5, kv_heads=1, cached=True)) == 2 * 5 * 8 * 4 / 2
