"""Every model type that a tiny config can build gives its stock results, or refuses to load.

Choose some types with `-k`, as in `pytest -m slow -k "llama or bridgetower" THIS_FILE`.
"""

import copy
import itertools
import resource
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface, PreTrainedConfig

import sdpa
from sdpa.integrations.transformers import _attention, register
from tests.support.architectures import (
    MODEL_TYPES,
    documents,
    model_classes,
    possible_inputs,
    randomise,
    text,
    tiny_configs,
)
from tests.support.compare import assert_close
from tests.support.tiny_models import FUSED, generate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

AS_DEFAULT = "as_default"
MOST_WEIGHTS, MOST_BYTES = 12_000_000, 2**31
REFUSED = {"minimax_m3_vl", "minimax_m3_vl_text"}
# Stock eager attention differs from the stock default in these, so only the default counts.
UNLIKE_UNDER_EAGER = {"nemotron3_5_asr", "nemotron_asr_streaming", "nemotron_asr_streaming_encoder"}
# Here it does because padding that sees nothing reaches the outputs.
UNLIKE_UNDER_EAGER |= {"recurrent_gemma", "voxtral_realtime_encoder"}


@dataclass
class Outcome:
    why_skipped: str = ""
    refused: bool = False
    generated: bool = False
    faults: list[str] = field(default_factory=list)
    on_our_kernels: set[str] = field(default_factory=set)  # The setups whose results need them.


@contextmanager
def contained():
    """No download and little memory, whatever a config asks for."""
    limits, statm = resource.getrlimit(resource.RLIMIT_DATA), Path("/proc/self/statm")
    if statm.exists() and limits[0] == resource.RLIM_INFINITY:
        used = int(statm.read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + MOST_BYTES, limits[1]))
    try:
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def configs_in(model):
    found = [each for module in model.modules() for each in vars(module).values()]
    return [each for each in found if isinstance(each, PreTrainedConfig)]


def implementations(model):
    return [config._attn_implementation for config in configs_in(model)]


def tensors_in(output, name="output"):
    if isinstance(output, torch.Tensor):
        return {name: output} if output.is_floating_point() else {}
    items = output.items() if isinstance(output, Mapping) else ()
    items = enumerate(output) if isinstance(output, list | tuple) else items
    parts = [
        tensors_in(each, f"{name}.{key}") for key, each in items if "attention" not in str(key)
    ]
    return {name: tensor for part in parts for name, tensor in part.items()}


def forward(inputs, model):
    """Without the outputs of padding tokens, on which even eager and the default differ."""
    outputs, real = tensors_in(model(**copy.deepcopy(inputs))), inputs.get("attention_mask")
    return {
        name: each[real.bool()] if real is not None and each.shape[:2] == real.shape else each
        for name, each in outputs.items()
    }


def generation(inputs, model):
    left_padded = {name: each.flip(1) for name, each in inputs.items()}
    return tensors_in(generate(model, left_padded, 3, num_beams=1, disable_compile=True).logits)


@torch.no_grad()
def run(case, model, names):
    for config, name in zip(configs_in(model), names, strict=True):
        config._attn_implementation_internal = name
    torch.manual_seed(0)
    return case(model)


def difference(got, want):
    try:
        for name in want:
            assert_close(got[name], want[name], label=name)
    except AssertionError as error:
        return str(error).partition("\n")[0]
    return None


def stock_results(model, default, outcome):
    """For each case that stock transformers can run: padded, unmasked, generating and packed."""
    results = {}

    def runs(case):
        try:
            want = run(case, model, default)
        except Exception as error:
            outcome.why_skipped = repr(error)
            return False
        if want and not any(each.isnan().any() for each in want.values()):
            results[case] = want
        return case in results

    inputs = next((each for each in possible_inputs(model) if runs(partial(forward, each))), {})
    if "attention_mask" in inputs:
        runs(partial(forward, {k: each for k, each in inputs.items() if k != "attention_mask"}))
    if "input_ids" in inputs and model.can_generate():
        outcome.generated = runs(partial(generation, text()))
        runs(partial(forward, documents()))
    return results


def compare(kind, model, default, outcome):
    setups = {FUSED: implementations(model), AS_DEFAULT: default}
    results = stock_results(model, default, outcome)
    for case, want in results.items():
        stock = {"the default": want}
        if "sdpa" in default and kind not in UNLIKE_UNDER_EAGER:
            stock["eager"] = run(case, model, ["eager"] * len(default))
        for setup, names in setups.items():
            with mock.patch.dict(AttentionInterface._global_mapping):
                register(as_default=setup == AS_DEFAULT)
                got = run(case, model, names)
                if setup not in outcome.on_our_kernels and needs_our_kernels(
                    case, model, names, got
                ):
                    outcome.on_our_kernels.add(setup)
            for name, each in stock.items():
                if fault := difference(got, each):
                    outcome.faults.append(f"{case.func.__name__}, {setup} against {name}: {fault}")
    return bool(results)


def needs_our_kernels(case, model, names, got):
    """Whether the comparison would notice if they were wrong."""

    def wrong(query, *others, **options):
        return sdpa.attention(-query, *others, **options)

    with mock.patch.object(_attention, "attention", wrong):
        return difference(run(case, model, names), got) is not None


@cache
def outcome_of(kind):
    """The first tiny model that stock transformers runs is built once, and used for every setup."""
    outcome = Outcome("takes none of our inputs")
    for make_config, model_class in itertools.product(tiny_configs(kind), model_classes(kind)):
        try:
            with torch.device("meta"):
                stock = model_class(make_config())
        except Exception as error:
            outcome.why_skipped = repr(error)
            continue
        if sum(each.numel() for each in (*stock.parameters(), *stock.buffers())) > MOST_WEIGHTS:
            outcome.why_skipped = "too large"
            continue
        torch.manual_seed(0)
        try:
            model = model_class._from_config(make_config(), attn_implementation=FUSED)
        except ValueError as error:
            if f'cannot use attn_implementation="{FUSED}"' not in str(error):
                raise
            return Outcome(refused=True)
        if compare(kind, randomise(model.float().eval()), implementations(stock), outcome):
            outcome.why_skipped = ""
            break
    return outcome


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_stock_results(kind):
    with contained():
        outcome = outcome_of(kind)
    if outcome.why_skipped:
        pytest.skip(f"stock transformers does not run a tiny one: {outcome.why_skipped[:200]}")
    assert not outcome.faults
    assert outcome.refused == (kind in REFUSED)


def test_most_types_were_compared():
    with contained():
        compared = [each for each in map(outcome_of, MODEL_TYPES) if not each.why_skipped]
    counts = {
        "compared": len(compared),
        "generated": sum(each.generated for each in compared),
        FUSED: sum(FUSED in each.on_our_kernels for each in compared),
        AS_DEFAULT: sum(AS_DEFAULT in each.on_our_kernels for each in compared),
    }
    floors = {"compared": 450, "generated": 150, FUSED: 370, AS_DEFAULT: 340}
    assert all(counts[name] >= floor for name, floor in floors.items()), counts
