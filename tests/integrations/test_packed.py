"""Documents that are packed into one row give what each gives alone."""

import pytest
import torch
from transformers import AutoModel, DataCollatorWithFlattening, StaticCache

from sdpa.integrations.transformers._attention import default_attention, fused_attention
from tests.support.compare import assert_close
from tests.support.tiny_models import (
    FUSED,
    SLIDING,
    VOCABULARY,
    KernelCalls,
    assert_trains_alike,
    eager_twin,
    tiny,
)

LENGTHS = (9, 1, 3, 12)


def flattened(**options):
    documents = [torch.randint(2, VOCABULARY, (length,)) for length in LENGTHS]
    collate = DataCollatorWithFlattening(**{"return_flash_attn_kwargs": True} | options)
    packed = collate([{"input_ids": each} for each in documents])
    del packed["labels"]
    return packed


def assert_like_each_alone(model, packed, **options):
    def outputs(each):
        if each is model:
            return model(**packed, **options)[0]
        return torch.cat([each(part)[0] for part in packed["input_ids"].split(LENGTHS, 1)], 1)

    assert_trains_alike(model, eager_twin(model), outputs)


@pytest.mark.parametrize(
    ("offsets", "use_cache"), [(True, True), (True, False), (False, False)], ids=str
)
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_decoders_train_on_the_packed_kernel(kind, offsets, use_cache):
    model, packed = tiny(kind), flattened(return_flash_attn_kwargs=offsets)
    with KernelCalls() as calls:
        model(**packed, use_cache=use_cache)
    assert [(p.mask, p.cu_seqlens_q is None) for p in calls.problems] == [(None, False)] * 2
    assert_like_each_alone(model, packed, use_cache=use_cache)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("mistral", SLIDING)], ids=str)
def test_the_default_trains(as_default, kind, options, use_cache):
    as_default()
    model = tiny(kind, implementation="sdpa", **options)
    assert_like_each_alone(model, flattened(), use_cache=use_cache)


@pytest.mark.parametrize("implementation", [FUSED, "sdpa"])
@pytest.mark.parametrize(
    ("kind", "options"), [("bert", {}), ("modernbert", {"local_attention": 6})]
)
def test_encoders_train(as_default, implementation, kind, options):
    as_default()
    assert_like_each_alone(tiny(kind, AutoModel, implementation, **options), flattened())


@pytest.mark.parametrize("implementation", [FUSED, "sdpa"])
@torch.no_grad()
def test_a_static_cache_with_room_to_spare(as_default, implementation):
    as_default()
    model, packed = tiny("llama", implementation=implementation), flattened()
    cache = StaticCache(model.config, max_cache_len=sum(LENGTHS) + 7)
    alone = [model(part).logits for part in packed["input_ids"].split(LENGTHS, 1)]
    assert_close(model(**packed, cache=cache).logits, torch.cat(alone, 1))


def test_a_model_that_reads_its_mask_finds_the_documents_in_it():
    model = tiny("gemma2")
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": kwargs["attention_mask"] + 0}),
        with_kwargs=True,
    )
    assert_like_each_alone(model, flattened(return_flash_attn_kwargs=False), use_cache=False)


def test_positions_that_restart_in_several_rows():
    model, tokens = tiny("gemma2"), torch.randint(2, VOCABULARY, (2, 9))
    positions = torch.stack([torch.arange(9) % 4, torch.arange(9) % 7])
    got, want = (
        each(tokens, position_ids=positions, use_cache=False).logits
        for each in (model, eager_twin(model))
    )
    assert_close(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("use_cache", [False, True])
def test_compiles_whole(use_cache):
    model, packed = tiny("gemma2"), flattened()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(*(each(**packed, use_cache=use_cache).logits for each in (compiled, model)))


@pytest.mark.parametrize("function", [fused_attention, default_attention])
@pytest.mark.parametrize(
    ("causal", "rows", "keys", "lengths"),
    [
        pytest.param(True, 10, 10, [3, 5, 2], id="padding after the last document"),
        pytest.param(True, 6, 6, [6], id="fewer tokens"),
        pytest.param(True, 1, 9, None, id="a decode step"),
        pytest.param(False, 10, 10, [10], id="an image encoder"),
        pytest.param(False, 8, 5, None, id="cross attention"),
    ],
)
def test_offsets_that_do_not_fit_a_layer(function, causal, rows, keys, lengths):
    layer, offsets = torch.nn.Module(), torch.tensor([0, 3, 8])
    layer.is_causal = causal
    tensors = [torch.randn(1, 2, length, 8) for length in (rows, keys, keys)]
    got, _ = function(layer, *tensors, None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    parts = zip(*(each.split(lengths or each.shape[2], 2) for each in tensors), strict=True)
    assert_close(got, torch.cat([function(layer, *part, None)[0] for part in parts], 1))
