"""Attention beside PyTorch's, over length, head dim, dtype, causality and pass.

Each problem is one pytest-benchmark group, in which the two libraries run one after the other.
Select with `-k`, as in `make bench-pytest ARGS='-k "float32 and dim64 and forward"'`.
"""

import pytest

import sdpa
from bench import functions
from bench.peers import BASELINE, OURS, PEERS
from bench.workload import Workload


@pytest.mark.benchmark(min_rounds=3, max_time=0.5, warmup=True, warmup_iterations=1)
@pytest.mark.parametrize("library", [BASELINE, OURS])
@pytest.mark.parametrize("training", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dim", [32, 64, 128], ids="dim{}".format)
@pytest.mark.parametrize("length", [128, 512, 2048], ids="length{}".format)
def test_attention(benchmark, length, dim, dtype, causal, training, library):
    workload = Workload(1, 8, length, dim, dtype=dtype, causal=causal, training=training)
    benchmark.extra_info["flops"] = workload.flops
    benchmark.group = str(workload)
    with sdpa.backend("cpu"):
        results = benchmark(PEERS[library].prepare(workload, workload.inputs()))
    assert all(result.isfinite().all() for result in results)


@pytest.mark.benchmark(min_rounds=3, max_time=0.5, warmup=True, warmup_iterations=1)
@pytest.mark.parametrize("library", [BASELINE, "flex", OURS])
@pytest.mark.parametrize("variant", functions.variants(quick=False), ids=str)
def test_functions(benchmark, variant, library):
    step = functions.steps_of(variant).get(library)
    if step is None:
        pytest.skip(f"{library} cannot run this")
    benchmark.group = str(variant)
    with sdpa.backend("cpu"):
        results = benchmark(step)
    assert all(result.isfinite().all() for result in results)
