"""Tiny random models give with "fused_attention" what they give with eager attention."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, masking_utils

from sdpa.integrations.transformers import GrowingCache
from sdpa.integrations.transformers._attention import fused_attention
from tests.support.compare import BF16, assert_close
from tests.support.spying import assert_same_function, qkv
from tests.support.tiny_models import (
    DECODERS,
    WINDOW,
    KernelCalls,
    assert_generates_alike,
    assert_trains_alike,
    batch,
    eager_twin,
    generate,
    tiny,
)

PADDINGS = [None, "left", "right"]
T5 = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}


def assert_like_eager(model, inputs, **options):
    real = inputs["attention_mask"].bool()
    assert_trains_alike(model, eager_twin(model), lambda each: each(**inputs, **options)[0][real])


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", [*DECODERS, "gpt2"])
def test_decoders_train(kind, padding):
    assert_like_eager(tiny(kind), batch(padding))


@pytest.mark.parametrize("cache", ["dynamic", "static", "growing"])
@pytest.mark.parametrize("kind", DECODERS)
def test_decoders_generate_from_left_padding(kind, cache):
    model, inputs = tiny(kind), batch("left")
    options = {"cache": GrowingCache(model.config)}
    got = generate(
        model, inputs, **options if cache == "growing" else {"cache_implementation": cache}
    )
    assert_generates_alike(got, generate(eager_twin(model), inputs))


@pytest.mark.parametrize("kind", DECODERS)
def test_a_prompt_in_pieces(kind):
    model, tokens = tiny(kind), batch()["input_ids"]
    cache = GrowingCache(model.config)
    with torch.no_grad():
        pieces = [model(piece, cache=cache).logits for piece in tokens.split([2, 7, 1, 3], 1)]
        assert_close(torch.cat(pieces, 1), eager_twin(model)(tokens).logits)


@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize(
    ("kind", "options"), [("bert", {}), ("modernbert", {"local_attention": 6})], ids=["all", "near"]
)
def test_encoders_train(kind, options, padding):
    model = tiny(kind, AutoModel, **options)
    with KernelCalls() as calls:
        model(**batch(padding))
    assert calls.problems[1].window_right == (3 if options else -1)
    assert_like_eager(model, batch(padding))


@pytest.mark.parametrize("padding", [None, "right"])
def test_t5_learns_its_position_bias(padding):
    model, source = tiny("t5", AutoModelForSeq2SeqLM, **T5), batch(padding)
    target = {f"decoder_{name}": value for name, value in batch(padding, 9).items()}
    twin = eager_twin(model)
    assert_trains_alike(model, twin, lambda each: each(**source, **target).logits)
    for stack in (model.encoder, model.decoder):
        assert stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight.grad.any()
    assert_generates_alike(generate(model, source), generate(twin, source))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_the_kernel_gets_flags_and_unrepeated_heads(kind, padding, monkeypatch):
    monkeypatch.delattr(masking_utils, "sdpa_mask")  # Every dense mask comes from it.
    with KernelCalls() as calls:
        tiny(kind)(**batch(padding))
    windows = [(problem.window_left, problem.window_right) for problem in calls.problems]
    assert windows == [(WINDOW - 1, 0), (-1, 0)]
    for problem in calls.problems:
        assert problem.key.shape[1] == problem.value.shape[1] == 2
        assert problem.mask is None if padding is None else problem.mask.shape == (3, 1, 1, 13)
        assert problem.softcap == 2 if kind == "gemma2" else problem.sinks.shape == (4,)


def test_chunks_are_not_taken_for_a_window():
    options = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size_mlp": 32}
    model = tiny("llama4_text", attention_chunk_size=4, moe_layers=[], **options)
    assert_like_eager(model, batch("left"))


def test_a_custom_mask_replaces_causality():
    model, tokens = tiny("llama"), batch()["input_ids"]
    mask = torch.randn(3, 1, 13, 13)
    assert_trains_alike(model, eager_twin(model), lambda each: each(tokens, mask).logits)


def test_a_decoder_made_bidirectional():
    for padding in (None, "right"):
        assert_like_eager(tiny("llama", is_causal=False), batch(padding))


def test_a_model_with_attention_of_its_own_gets_the_mask_it_expects():
    assert_like_eager(tiny("bloom"), batch("left"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edited_mask_is_obeyed(mode):
    def hide_second_key(layer, args, kwargs):
        kwargs["attention_mask"][..., 1] = torch.finfo(torch.float32).min

    model, tokens = tiny("llama"), batch()["input_ids"]
    with mode():
        unedited = model(tokens).logits
        model.model.layers[0].register_forward_pre_hook(hide_second_key, with_kwargs=True)
        assert_close(model(tokens).logits, eager_twin(model)(tokens).logits)
        assert not torch.allclose(model(tokens).logits, unedited)


def test_dropout_only_in_training():
    model = tiny("llama", attention_dropout=0.25)
    with KernelCalls() as calls:
        model.train()(**batch())
        model.eval()(**batch())
    assert [problem.dropout_p for problem in calls.problems] == [0.25, 0.25, 0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny("gemma2").train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_like_eager(model, batch("right"), use_cache=False)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_bfloat16(autocast):
    model, inputs = tiny("gemma2", initializer_range=0.05), batch("right")
    want = eager_twin(model)(**inputs).logits
    with torch.autocast("cpu", enabled=autocast):
        got = (model if autocast else model.to(BF16))(**inputs).logits
    real = inputs["attention_mask"].bool()
    assert_close(got[real], want[real], BF16)


@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiles_whole(part):
    model, inputs = tiny("gemma2"), batch("right")
    twin = eager_twin(model)
    torch.compiler.reset()
    for module in [model] if part == "model" else model.model.layers:
        module.compile(backend="eager", fullgraph=True)
    real = inputs["attention_mask"].bool()
    assert_trains_alike(model, twin, lambda each: each(**inputs, use_cache=False).logits[real])


def test_without_a_mask_the_layer_says_whether_it_is_causal():
    layer, (query, key, value) = torch.nn.Module(), torch.randn(3, 1, 2, 5, 8)
    layer.is_causal = True
    for given, causal in ((None, True), (False, False)):
        out, _ = fused_attention(layer, query, key, value, None, is_causal=given)
        want = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
        assert_close(out, want.transpose(1, 2))


@pytest.mark.parametrize(
    ("option", "message"),
    [("sinks", "must have shape"), ("block_indices", "no block_indices, got one from Identity")],
)
def test_an_option_that_would_be_misread_raises(option, message):
    x = torch.ones(1, 1, 1, 8)
    with pytest.raises(RuntimeError, match=message):
        fused_attention(torch.nn.Identity(), x, x, x, None, **{option: x})


def test_a_sink_for_each_row():
    def formula(query, key, value, sinks):
        scores = torch.cat([query @ key.mT / 8**0.5, sinks], 3)
        return (scores.softmax(3)[..., :-1] @ value).transpose(1, 2)

    def ours(*tensors):
        return fused_attention(torch.nn.Identity(), *tensors[:3], None, sinks=tensors[3])[0]

    assert_same_function(ours, formula, [*qkv(), torch.randn(2, 3, 7, 1) + 2])


@pytest.mark.slow
def test_transformers_is_imported_only_when_asked_for(request):
    script = "import sys, sdpa.integrations; sys.exit('transformers' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", script], cwd=request.config.rootpath) == 0
