"""Pretrained models, downloaded by name, agree with eager attention."""

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

from sdpa.integrations.transformers import GrowingCache
from tests.support.compare import assert_close
from tests.support.spying import BACKWARD, FORWARD, operator_calls
from tests.support.tiny_models import FUSED, assert_generates_alike, generate

pytestmark = pytest.mark.slow

TEXTS = [
    "The lighthouse keeper climbed the stairs every evening, counting each of them, and",
    "The capital of France is",
]


def fused_and_eager(auto, name):
    return [
        auto.from_pretrained(name, attn_implementation=each, dtype=torch.float32)
        for each in (FUSED, "eager")
    ]


def count(calls, operator):
    return [name for name, _ in calls].count(operator)


def test_smollm2_generates_from_left_padding():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, eager = fused_and_eager(AutoModelForCausalLM, name)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with operator_calls() as calls:
        got = generate(model, inputs, cache=GrowingCache(model.config))
    assert count(calls, FORWARD) == len(got.logits) * model.config.num_hidden_layers
    assert_generates_alike(got, generate(eager, inputs))
    assert "Paris" in tokenizer.decode(got.sequences[1])


def test_t5_training_step():
    """Without dropout, since the two drop different weights."""
    name = "google-t5/t5-small"
    model, eager = fused_and_eager(AutoModelForSeq2SeqLM, name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100).flip(0)
    with operator_calls() as calls:
        loss = model(**inputs, labels=labels).loss
        loss.backward()
    assert count(calls, BACKWARD) == 3 * model.config.num_layers
    want = eager(**inputs, labels=labels).loss
    want.backward()
    assert_close(loss, want)
    for (label, weight), exact in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert (weight.grad - exact.grad).norm() <= 1e-3 * exact.grad.norm(), label


@torch.no_grad()
def test_minilm_embeds_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, eager = fused_and_eager(AutoModel, name)
    inputs = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    with operator_calls() as calls:
        got = model(**inputs).last_hidden_state
    assert count(calls, FORWARD) == model.config.num_hidden_layers
    assert_close(got, eager(**inputs).last_hidden_state)


@torch.no_grad()
def test_whisper_encodes_and_decodes():
    name, rate = "openai/whisper-tiny", 16_000
    model, eager = fused_and_eager(AutoModelForSpeechSeq2Seq, name)
    seconds = torch.arange(3 * rate) / rate
    chirp = torch.sin(2000 * seconds**2) / 4 + torch.randn(3 * rate) / 50
    inputs = AutoProcessor.from_pretrained(name)(
        chirp.numpy(), sampling_rate=rate, return_tensors="pt"
    )
    options = {"language": "en", "task": "transcribe", "max_new_tokens": 8}
    tokens = model.generate(**inputs, **options)
    assert torch.equal(tokens, eager.generate(**inputs, **options))
    with operator_calls() as calls:
        got = model(**inputs, decoder_input_ids=tokens)
    assert count(calls, FORWARD) == model.config.encoder_layers + 2 * model.config.decoder_layers
    want = eager(**inputs, decoder_input_ids=tokens)
    assert_close(got.encoder_last_hidden_state, want.encoder_last_hidden_state)
    assert_close(got.logits, want.logits)
