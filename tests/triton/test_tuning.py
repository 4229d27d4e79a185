"""SDPA_AUTOTUNE=1: Triton's autotuner and disk cache, around the interpreter and a mock clock."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import sdpa
from sdpa._kernels import configs, tuning, variants
from tests.support.compare import F16, F32, assert_close, leaf, randn
from tests.support.conformance.backend import Backend
from tests.support.conformance.checks import QKV, check
from tests.support.imagined_gpu import A10, A100, B200, H100, MI300X
from tests.support.inputs import LAYOUTS, qkv
from tests.support.triton.candidates import MOST_CANDIDATES, candidate
from tests.support.triton.interpreter import interpreted

BACKEND = Backend("triton", "triton", dtypes=(F16, F32), complete=True)


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Turns tuning on for calls of any size, with nothing chosen yet."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for name, value in {"IS_ON": True, "FEWEST_SCORES": 0, "FEWEST_DECODE_SCORES": 0}.items():
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(tuning, "_chosen", {})


@pytest.fixture
def gpu(tuned, monkeypatch):
    """An interpreted H100, whose clock makes each trial faster than the last."""
    state = SimpleNamespace(trials=0, capturing=False, launches=[])

    def time(trial, quantiles):
        trial()
        state.trials += 1
        return [1 / state.trials] * len(quantiles)

    driver = SimpleNamespace(
        get_benchmarker=lambda: time, get_current_target=lambda: GPUTarget("cuda", 90, 32)
    )
    monkeypatch.setattr("triton.runtime.autotuner.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    with interpreted(H100), sdpa.backend("triton"), monkeypatch.context() as patches:
        launch = variants.launch

        def logged(kernel, programs, *arguments, **options):
            state.launches.append((options.get("KEYS"), arguments[1] is not None))
            launch(kernel, programs, *arguments, **options)

        patches.setattr(variants, "launch", logged)
        yield state


def attend(rows=20, keys=30, dtype=F16, **options):
    check(BACKEND, *qkv(rows, keys, 16, dtype, heads=1), wrt=(), **options)


FIXED, LAST = (64, False), (128, True)  # The keys in a tile, and whether descriptors load them.


def test_the_fastest_candidate_serves_every_length(gpu):
    attend()
    assert gpu.trials == MOST_CANDIDATES
    gpu.launches.clear()
    attend(33, 1)
    assert (gpu.trials, gpu.launches) == (MOST_CANDIDATES, [LAST])
    attend(causal=True)
    assert gpu.trials == 2 * MOST_CANDIDATES


def test_another_process_finds_the_choice_on_disk(gpu):
    attend()
    tuning._chosen.clear()
    attend(keys=40)
    assert (gpu.trials, gpu.launches[-1]) == (MOST_CANDIDATES, LAST)


def test_a_capture_times_nothing_but_uses_what_is_known(gpu):
    gpu.capturing = True
    attend()
    assert (gpu.trials, gpu.launches) == (0, [FIXED])
    gpu.capturing = False
    attend()
    gpu.capturing = True
    attend()
    assert gpu.launches[-1] == LAST


def test_small_repeatable_and_float32_calls_take_the_table(gpu, monkeypatch):
    attend(dtype=F32)
    torch.use_deterministic_algorithms(True)
    try:
        attend()
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(tuning, "FEWEST_SCORES", 20 * 30 + 1)
    attend()
    assert (gpu.trials, gpu.launches) == (0, [FIXED] * 3)


def test_trials_add_nothing_to_gradients(gpu, monkeypatch):
    monkeypatch.setattr(
        configs, "candidates", lambda *_: (configs.SMALLEST, configs.Config(32, 16, 4, 1))
    )
    query, key, value = qkv(3, 5, 16, F16, heads=1)
    bias, mask = leaf(randn(5)), leaf(randn(5))
    sdpa.attention(
        query, key, value, mask=mask, score_mod=lambda score, b, h, i, j: score + bias[j]
    ).sum().backward()
    assert gpu.trials == 3 * 2
    exact = leaf((bias + mask).double())
    with sdpa.backend("reference"):
        sdpa.attention(query.double(), key.double(), value.double(), mask=exact).sum().backward()
    assert_close(bias.grad, exact.grad, F16)
    assert_close(mask.grad, exact.grad, F16)


def test_candidates_that_do_not_fit_are_passed_over_once(gpu, monkeypatch):
    launch, refusals = variants.launch, []

    def cramped(kernel, *arguments, **options):
        if options["KEYS"] > configs.SMALLEST.keys:
            refusals.append(options)
            raise triton.OutOfResources(2, 1, "shared memory")
        launch(kernel, *arguments, **options)

    with monkeypatch.context() as patches:
        patches.setattr(variants, "launch", cramped)
        attend()
        refusals.clear()
        attend()
    assert not refusals


def test_descriptors_load_only_what_the_hardware_can():
    query, key, value = qkv(1, 20, 16, F16)
    others = LAYOUTS["inset"](key), LAYOUTS["column_major"](key), key[:, :, :1].expand_as(key)
    with interpreted(H100), sdpa.backend("triton"), candidate(-1) as taken:
        for each in (key, *others):
            check(BACKEND, query, each, value, wrt=())
            assert taken["decode"].descriptors == (each is key)


def test_descriptors_pad_keys_and_columns_with_zeros():
    with interpreted(H100), sdpa.backend("triton"), candidate(-1) as taken:
        inputs = qkv(20, 30, 48, F16, batch=2, heads=2, kv_heads=1, value_dim=80)
        check(BACKEND, *inputs, causal=True)
    assert [each.descriptors for each in taken.values()] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("index", [1, 2])
@pytest.mark.parametrize("dim", configs.HEAD_DIMS)
@pytest.mark.parametrize("model", [A100, A10, B200, MI300X], ids=lambda each: each.architecture)
def test_the_other_architectures_candidates(model, dim, index):
    """The conformance suite runs those of sm_90."""
    with interpreted(model), sdpa.backend("triton"), candidate(index):
        check(BACKEND, *qkv(140, 270, dim, F16, heads=1), window=(200, 0))
        check(BACKEND, *qkv(9, 520, dim, F16, heads=4, kv_heads=1), causal=True, wrt=())


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "is_on"), [("1", True), ("0", False), (None, False)])
def test_the_switch(setting, is_on):
    environment = {name: value for name, value in os.environ.items() if name != "SDPA_AUTOTUNE"}
    environment |= {} if setting is None else {"SDPA_AUTOTUNE": setting}
    command = [sys.executable, "-c", "from sdpa._kernels import tuning; print(tuning.IS_ON)"]
    assert subprocess.check_output(command, env=environment, text=True) == f"{is_on}\n"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tuned):
    on_gpu = Backend("triton", "triton", "cuda", dtypes=(F16,), complete=True)
    with on_gpu.forced():
        check(on_gpu, *qkv(300, 400, 64, F16), mask=randn(400), wrt=(*QKV, "mask"))
        check(on_gpu, *qkv(1, 3000, 64, F16), wrt=())
    assert {"prefill", "decode", "query_gradients", "key_gradients"} <= {
        name for name, *_ in tuning._chosen
    }
