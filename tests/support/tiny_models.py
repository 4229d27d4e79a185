"""Tiny random models, and their comparison with eager attention."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from sdpa._core.problem import Problem
from tests.support.compare import assert_close

FUSED = "fused_attention"
VOCABULARY, WINDOW = 64, 5
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.3,  # So that scores differ enough for a wrong one to show.
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
SLIDING = {**GROUPED, "sliding_window": WINDOW}
DECODERS = {
    "llama": GROUPED,
    "gemma2": {
        **GROUPED,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "gpt_oss": {
        **GROUPED,
        "sliding_window": WINDOW,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
    },
}


class KernelCalls(TorchDispatchMode):
    """The problems that reach the forward operator."""

    def __init__(self):
        super().__init__()
        self.problems = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.sdpa.attention_forward.default:
            self.problems.append(Problem(*args))
        return op(*args, **kwargs or {})


def tiny(kind, auto=AutoModelForCausalLM, implementation=FUSED, **options):
    config = AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | options)
    return auto.from_config(config, attn_implementation=implementation).eval()


def eager_twin(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():  # Encoders and decoders may have configs of their own.
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    return twin


def batch(padding=None, length=13):
    """Three sequences, two of them padded on the given side."""
    visible = torch.arange(length) < torch.tensor([[length], [length - 4], [3]])
    visible = {None: torch.ones_like(visible), "right": visible, "left": visible.flip(1)}[padding]
    tokens = torch.randint(2, VOCABULARY, visible.shape) * visible
    return {"input_ids": tokens, "attention_mask": visible.long()}


def assert_trains_alike(model, twin, outputs):
    """`outputs(model)` agrees between the two, and so does every gradient of it."""
    got, want = outputs(model), outputs(twin)
    assert_close(got, want)
    upstream = torch.randn_like(want)
    got.backward(upstream)
    want.backward(upstream)
    for (name, weight), exact in zip(model.named_parameters(), twin.parameters(), strict=True):
        if exact.grad is not None:
            assert_close(weight.grad, exact.grad, label=name)


def generate(model, inputs, steps=8, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return model.generate(**inputs, max_new_tokens=steps, **options)


def assert_generates_alike(got, want):
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.cat(got.logits), torch.cat(want.logits))
