"""Pretrained GPT-2, unchanged, gives PyTorch's numbers under `activate()`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sdpa
from tests.support.compare import assert_close
from tests.support.spying import BACKWARD, FORWARD, operator_calls

NAME = "openai-community/gpt2"
PROMPTS = [
    "The lighthouse keeper climbed the stairs every evening, counting each of them, and",
    "Attention is",
]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="sdpa").eval()


# One prompt arrives as `is_causal`, and two of different lengths as a mask.
@pytest.fixture(scope="module", params=[1, 2], ids=["causal", "padded"])
def batch(request):
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(PROMPTS[: request.param], padding=True, return_tensors="pt")


def on_our_kernels(function):
    """The function's result, and how often our forward and backward operators ran."""
    with sdpa.activate(), sdpa.backend("cpu"), operator_calls() as calls:
        result = function()
    called = [name for name, _ in calls]
    assert not [name for name in called if name.startswith("aten::_scaled_dot_product")]
    return result, called.count(FORWARD), called.count(BACKWARD)


def test_logits_and_gradients(model, batch):
    def step():
        logits = model(**batch).logits
        labels = batch.input_ids[:, 1:].masked_fill(batch.attention_mask[:, :-1] == 0, -100)
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten())
        return logits, torch.autograd.grad(loss, list(model.parameters()))

    want_logits, want_grads = step()
    (logits, grads), forwards, backwards = on_our_kernels(step)
    assert forwards >= backwards == model.config.n_layer
    assert_close(logits, want_logits, label="logits")
    for (name, _), grad, want in zip(model.named_parameters(), grads, want_grads, strict=True):
        assert (grad - want).norm() <= 1e-3 * want.norm(), name


def test_greedy_tokens(model, batch):
    steps = 8

    def generate():
        end = model.config.eos_token_id
        return model.generate(**batch, max_new_tokens=steps, do_sample=False, pad_token_id=end)

    tokens, forwards, _ = on_our_kernels(generate)
    assert forwards == steps * model.config.n_layer
    assert torch.equal(tokens, generate())
