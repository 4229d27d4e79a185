"""Whole models beside stock PyTorch, in time and peak memory: `python -m bench.models`.

Stock is transformers' default: PyTorch's SDPA and `DynamicCache`. Ours is "fused_attention" and
`GrowingCache`. Both run in float32 on one copy of the weights, and take turns.
"""

import argparse
import copy
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, PreTrainedModel
from transformers.utils import logging

import sdpa
from bench.measure import median_seconds, peak_memory
from sdpa import _C
from sdpa.integrations.transformers import GrowingCache, register

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
IMPLEMENTATIONS = {"stock": "sdpa", "ours": "fused_attention"}
CACHES = {"stock": DynamicCache, "ours": GrowingCache}
TRAINING_TOKENS, PROMPT_TOKENS = 1024, 4096
ENCODER_TOKENS, ENCODER_TEXTS = 512, 8
DECODE_STEPS = 16
ROW = "{:<42}{:>13}{:>13}{:>11}{:>12}{:>12}"
MIB = 1 << 20

Work = Callable[[str], object]  # Takes "stock" or "ours".


@dataclass(frozen=True)
class Measurement:
    name: str
    tokens: int
    seconds: dict[str, float]  # Per step.
    peak_bytes: dict[str, int]  # Above the loaded model.
    speed_up: float

    def __str__(self) -> str:
        return ROW.format(
            f"{self.name}, {self.tokens:,} tokens",
            *[f"{seconds * 1e3:,.1f} ms" for seconds in self.seconds.values()],
            f"{self.speed_up:.2f}x",
            *[f"{peak / MIB:,.0f} MiB" for peak in self.peak_bytes.values()],
        )


def load(name: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def contenders(model: PreTrainedModel, work: Work) -> dict[str, Callable[[], object]]:
    def run(side: str) -> object:
        model.config._attn_implementation = IMPLEMENTATIONS[side]
        with sdpa.backend("cpu"):  # Stock never calls us. Ours cannot fall back.
            return work(side)

    return {side: partial(run, side) for side in IMPLEMENTATIONS}


def measure(
    name: str,
    tokens: int,
    model: PreTrainedModel,
    work: Work,
    *,
    rounds: int,
    steps: int = 1,
    work_for_memory: Work | None = None,
) -> Measurement:
    """The runs that measure memory also warm up those that measure time."""
    for_memory = contenders(model, work_for_memory or work)
    peaks = {side: peak_memory(run) for side, run in for_memory.items()}
    medians = median_seconds(contenders(model, work), rounds=rounds, warm_up=False)
    seconds = {side: median / steps for side, median in medians.items()}
    return Measurement(name, tokens, seconds, peaks, seconds["stock"] / seconds["ours"])


def training(tokens: int, rounds: int) -> Iterator[Measurement]:
    """Forward and backward on a batch of one, with GPT-2's own dropout and without. No optimiser.

    PyTorch does not fuse attention that has dropout.
    """
    model = load(GPT2)
    text = torch.randint(model.config.vocab_size, (1, tokens))

    def step(side: str, length: int = tokens) -> None:
        model(text[:, :length], labels=text[:, :length], use_cache=False).loss.backward()
        model.zero_grad()

    for page_in in contenders(model, partial(step, length=8)).values():
        page_in()  # Weights are mapped lazily, and would count against the first to run.
    yield measure("GPT-2 training, dropout", tokens, model.train(), step, rounds=rounds)
    yield measure("GPT-2 training, no dropout", tokens, model.eval(), step, rounds=rounds)


@torch.inference_mode()
def encoder(tokens: int, rounds: int) -> Iterator[Measurement]:
    """A batch of full-length texts, and one padded from lengths between a quarter and all of it."""
    model = AutoModel.from_pretrained(BERT, dtype=torch.float32).eval()
    texts = torch.randint(model.config.vocab_size, (ENCODER_TEXTS, tokens))
    lengths = torch.linspace(tokens, tokens / 4, ENCODER_TEXTS).ceil()

    def encode(mask: torch.Tensor | None, side: str) -> None:
        model(texts, attention_mask=mask)

    for page_in in contenders(model, lambda side: model(texts[:1, :8])).values():
        page_in()
    for name, mask in (("full", None), ("padded", torch.arange(tokens) < lengths[:, None])):
        title = f"BERT, {ENCODER_TEXTS} {name} texts"
        yield measure(title, tokens, model, partial(encode, mask), rounds=rounds)


@torch.inference_mode()
def inference(tokens: int, rounds: int) -> Iterator[Measurement]:
    model = load(SMOLLM2).eval()
    prompt = torch.randint(model.config.vocab_size, (1, tokens))
    caches, logits = {}, {}

    def prefill(side: str, length: int = tokens) -> None:
        caches[side] = CACHES[side](config=model.config)
        logits[side] = model(prompt[:, :length], cache=caches[side], logits_to_keep=1)[0]

    def prefill_and_discard(side: str) -> None:
        prefill(side)
        del caches[side]

    def decode(side: str, cache: DynamicCache | None = None) -> None:
        cache = caches[side] if cache is None else cache
        for step in range(DECODE_STEPS):
            model(prompt[:, step % tokens, None], cache=cache)
        cache.crop(-DECODE_STEPS)

    def decode_from_own_cache(side: str) -> None:
        """Counts the cache, spare room included, in the peak."""
        decode(side, copy.deepcopy(caches[side]))

    for page_in in contenders(model, partial(prefill, length=8)).values():
        page_in()
    yield measure(
        "SmolLM2 prefill",
        tokens,
        model,
        prefill,
        rounds=rounds,
        work_for_memory=prefill_and_discard,
    )
    torch.testing.assert_close(logits["ours"], logits["stock"], rtol=1e-3, atol=1e-3)
    yield measure(
        "SmolLM2 decode step",
        tokens,
        model,
        decode,
        rounds=3 * rounds,
        steps=DECODE_STEPS,
        work_for_memory=decode_from_own_cache,
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--only", choices=["training", "encoder", "inference"])
    parser.add_argument("--rounds", type=positive, default=3, help="timed turns (default: 3)")
    parser.add_argument("--shrink", type=positive, default=1, help="divide every length by this")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json must be in a folder that exists, got {options.json}")

    register()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    machine = {"torch": torch.__version__, "isa": _C.cpu_isa(), "threads": torch.get_num_threads()}
    print("sdpa ({isa}) beside PyTorch {torch}, on {threads} CPU threads\n".format(**machine))
    print(ROW.format("workload", "stock", "ours", "speed-up", "stock peak", "our peak"))
    results = []
    suites = {training: TRAINING_TOKENS, encoder: ENCODER_TOKENS, inference: PROMPT_TOKENS}
    for suite, tokens in suites.items():
        if options.only in (None, suite.__name__):
            for result in suite(max(tokens // options.shrink, 2), options.rounds):
                print(result, flush=True)
                results.append(asdict(result))
    print("\nTimes are medians. A peak is resident memory above the loaded model.")
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "results": results}, indent=2))


if __name__ == "__main__":
    main()
