"""The whole-model benchmark runs, and its memory gauge reads true."""

import json
import sys

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from bench import measure, models, serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_peak_memory_forgets_earlier_peaks():
    for mebibytes in (128, 48):
        peak = measure.peak_memory(lambda size=mebibytes << 20: torch.ones(size, dtype=torch.uint8))
        assert peak / 2**20 == pytest.approx(mebibytes, abs=8)


def test_contenders_take_turns():
    order = []
    contenders = {name: lambda name=name: order.append(name) for name in "ab"}
    samples = measure.take_turns(contenders, rounds=2)
    assert "".join(order) == "ababba" and [len(each) for each in samples.values()] == [2, 2]


@pytest.mark.slow
def test_models_benchmark_writes_json(tmp_path, monkeypatch):
    path = tmp_path / "models.json"
    monkeypatch.setattr(sys, "argv", ["models", "--shrink=64", "--rounds=1", f"--json={path}"])
    models.main()
    results = json.loads(path.read_text())["results"]
    assert [result["tokens"] for result in results] == [16, 16, 8, 8, 64, 64]
    for result in results:
        assert result["speed_up"] == result["seconds"]["stock"] / result["seconds"]["ours"]
    assert min(results[0]["peak_bytes"].values()) > 400 << 20  # GPT-2's gradients.


@pytest.mark.slow
def test_serving_benchmark_prints_its_tables(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["serving", "--shrink=32", "--rounds=1"])
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", sdpa_attention_forward)
    serving.main()
    _, perplexity, decode, batching = (
        {cells[1].strip(): cells[2:-1] for cells in (row.split("|") for row in table.splitlines())}
        for table in capsys.readouterr().out.strip().split("\n\n")
    )
    assert float(perplexity["float32"][0]) == pytest.approx(float(perplexity["stock"][0]), rel=1e-3)
    assert float(decode["int8"][2]) < float(decode["float32"][2]) / 3
    assert int(batching["ours"][2]) == serving.PROMPTS
