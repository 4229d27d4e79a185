"""8-bit `GrowingCache`s, and ours as transformers' default: continuous batching."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, DynamicCache

import sdpa
from sdpa.integrations.transformers import GrowingCache, _attention
from tests.support.compare import assert_close
from tests.support.quantized import each_byte, widened
from tests.support.tiny_models import (
    FUSED,
    SLIDING,
    assert_generates_alike,
    batch,
    generate,
    tiny,
)


class RoundingCache(DynamicCache):
    """Holds in float32 what an 8-bit cache stands for."""

    byte = torch.int8

    def update(self, keys, values, *arguments, **options):
        rounded = [widened(*sdpa.quantize(each, self.byte)).float() for each in (keys, values)]
        return super().update(*rounded, *arguments, **options)


@each_byte
@pytest.mark.parametrize(
    ("kind", "implementation", "beams"),
    [("gemma2", FUSED, 1), ("gemma2", FUSED, 3), ("gemma2", "eager", 3), ("llama", "sdpa", 1)],
)
def test_generation_from_an_8_bit_cache(byte, kind, implementation, beams):
    model, inputs = tiny(kind, implementation=implementation, head_dim=6), batch("left")
    exact, cache = RoundingCache(config=model.config), GrowingCache(model.config, dtype=byte)
    exact.byte = byte
    with mock.patch.object(_attention, "attention", wraps=sdpa.attention) as calls:
        got = generate(model, inputs, cache=cache, num_beams=beams)
    assert all("key_scales" in call.kwargs for call in calls.call_args_list)
    assert calls.called == (implementation == FUSED)
    assert_generates_alike(got, generate(model, inputs, cache=exact, num_beams=beams))
    assert all(layer.keys.records.shape[3] == 12 for layer in cache.layers)


@torch.no_grad()
def test_an_8_bit_cache_appends_in_place_and_survives_being_handled():
    cache, exact = GrowingCache(dtype=torch.int8), RoundingCache()

    def step(tokens, sequences):
        new = torch.randn(2, sequences, 2, tokens, 8)
        got, want = cache.update(*new, 0), exact.update(*new, 0)
        torch.testing.assert_close([each + 0 for each in got], list(want))
        return got[0].records.data_ptr()

    assert step(9, 2) == step(1, 2)
    for each in (cache, exact):
        each.crop(-3)
        each.batch_repeat_interleave(2)
        each.batch_select_indices(torch.tensor([0, 3, 1]))
    assert cache.layers[0].keys.records.shape == (3, 2, 7, 12)
    cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
    step(1, 3)
    cache.layers[0].keys = cache.layers[0].keys.clone()
    step(1, 3)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        cache.layers[0].keys.mul_(2)
    cache.reset(), exact.reset()
    step(2, 1)


def test_an_8_bit_cache_raises_only_once_a_gradient_is_asked_for():
    model, tokens = tiny("llama"), batch()["input_ids"]
    logits = model(tokens, cache=GrowingCache(dtype=torch.int8)).logits
    assert_close(logits, model(tokens, cache=RoundingCache()).logits)
    with pytest.raises(RuntimeError, match="no gradient"):
        logits.sum().backward()
    with pytest.raises(RuntimeError, match="dtype must be"):
        GrowingCache(dtype=torch.float16)


@pytest.mark.slow
@torch.no_grad()
def test_an_8_bit_cache_in_a_compiled_model():
    model, tokens = tiny("llama"), batch()["input_ids"]
    compiled = torch.compile(model, backend="aot_eager")
    cache, exact = GrowingCache(model.config, dtype=torch.int8), RoundingCache()
    for part in tokens.split(6, 1):
        assert_close(compiled(part, cache=cache).logits, model(part, cache=exact).logits)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", [None, "left"])
def test_the_default_generates_stock_tokens(as_default, cache, padding):
    model, inputs = (
        tiny("mistral", implementation=None, **SLIDING),
        batch(padding, length=4 if padding is None else 13),
    )
    options = {"cache_implementation": cache, "disable_compile": True}
    want = generate(model, inputs, **options)
    as_default()
    assert_generates_alike(generate(model, inputs, **options), want)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_the_default_gives_stock_results_in_encoders(as_default, kind):
    inputs = batch("right")
    if kind == "t5":
        model = tiny(kind, AutoModelForSeq2SeqLM, None, d_kv=8, d_ff=16, num_decoder_layers=1)
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    else:
        model = tiny(kind, AutoModel, None)
    want = model(**inputs)[0]
    as_default()
    assert_close(model(**inputs)[0], want)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_continuous_batching_runs_the_packed_kernel(as_default, kind):
    model = tiny(kind, implementation=None, eos_token_id=63, **SLIDING if kind == "mistral" else {})
    prompts = [list(range(2, 2 + length)) for length in (30, 7, 1, 18)]

    def tokens():
        results = model.generate_batch(
            prompts,
            generation_config=transformers.GenerationConfig(max_new_tokens=5, eos_token_id=63),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                num_blocks=16, max_batch_tokens=24
            ),
            progress_bar=False,
        )
        return sorted(result.generated_tokens for result in results.values())

    want = tokens()
    as_default()
    with mock.patch.object(_attention, "attend_packed", wraps=_attention.attend_packed) as packed:
        assert tokens() == want and all(want)
    assert packed.called
