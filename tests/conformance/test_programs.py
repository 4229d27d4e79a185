"""Whole programs on each backend: what a user tries first on a new GPU."""

import random

import pytest
import torch

import sdpa
from sdpa._core import tally
from tests.support.compare import assert_close
from tests.support.conformance.checks import check
from tests.support.conformance.sequences import check_batch, lay_out


@pytest.fixture
def served(backend, monkeypatch):
    """Fails the test unless a call reached the backend."""
    monkeypatch.setattr(tally, "current", tally.Tally())
    yield
    assert f"\n{backend.name} " in tally.current.table()


def test_each_kernel_on_ragged_tiles(backend):
    """Few enough calls to run under compute-sanitizer."""
    inputs, dtype = backend.qkv(70, 133, 64, heads=2, kv_heads=1), backend.dtypes[0]
    check(backend, *inputs, causal=True)
    check(backend, *inputs, window=(40, 3), softcap=5.0, dropout_p=0.1)
    paged = lay_out(random.Random(0), 1, [300, 17], "paged", dtype)
    check_batch(backend, paged, num_splits=2)


def test_pytorchs_function_while_activated(backend, served):
    def routed(query, key, value, **_):
        with sdpa.activate():
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=True
            )

    check(backend, *backend.qkv(40, 40, 64), call=routed, causal=True, align="top_left")


@pytest.mark.slow
def test_a_transformers_model_trains_and_generates(backend, served):
    pytest.importorskip("transformers")
    from sdpa.integrations.transformers import GrowingCache, register
    from tests.support import tiny_models

    register()
    dtype = backend.dtypes[0]
    model = tiny_models.tiny("llama", head_dim=64, initializer_range=0.05).to(dtype)
    exact, inputs = tiny_models.eager_twin(model).double(), tiny_models.batch()
    model.to(backend.device)
    placed = {name: backend.place(each) for name, each in inputs.items()}
    for each, given in ((model, placed), (exact, inputs)):
        each(**given, labels=given["input_ids"]).loss.backward()
    got, want = (each.model.layers[0].self_attn.k_proj.weight.grad for each in (model, exact))
    assert_close(got / want.abs().max().item(), want / want.abs().max(), dtype)

    steps = tiny_models.generate(model, placed, 3, cache=GrowingCache(model.config))
    want = exact(steps.sequences.cpu()).logits[:, -4:-1]
    assert_close(torch.stack(steps.logits, 1), want, dtype)


@pytest.mark.slow
def test_training_under_reduce_overhead(backend, served):
    """On a GPU, the first step warms up, the second records and the others replay."""
    torch.compiler.reset()
    attend = torch.compile(sdpa.attention, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check(backend, *backend.qkv(40, 40, 64), call=attend, causal=True)
