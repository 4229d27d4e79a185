"""8-bit caches and continuous batching, beside what users have: `python -m bench.serving`."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import sdpa
from bench.measure import median_seconds
from bench.models import DECODE_STEPS, MIB, SMOLLM2, load, positive
from sdpa.integrations.transformers import GrowingCache, register

Table = Iterator[tuple[str, ...]]  # The first row is the header.

BYTES = {"int8": torch.int8, "float8": torch.float8_e4m3fn}
# Batch, query heads, key heads, keys and dim. The last is one layer of SmolLM2.
DECODE_SHAPES = ((8, 16, 16, 8192, 64), (4, 32, 8, 8192, 128), (1, 9, 3, 8000, 64))
PASSAGES, PASSAGE_TOKENS = 8, 1024
CACHED_TOKENS = 8000
PROMPTS, LONGEST_PROMPT, NEW_TOKENS = 32, 512, 32


def kernel(shrink: int, rounds: int) -> Table:
    """One decode step's speed, as a multiple of ours on a float32 cache."""
    yield "Batch × heads × keys × dim", "float16", *BYTES  # noqa: RUF001
    for batch, heads, key_heads, keys, dim in DECODE_SHAPES:
        query = torch.randn(batch, heads, 1, dim)
        states = torch.randn(2, batch, key_heads, keys // shrink, dim)
        calls = {
            "float32": partial(sdpa.attention, query, *states),
            "float16": partial(sdpa.attention, query.half(), *states.half()),
        }
        for name, dtype in BYTES.items():
            values, (key_scales, value_scales) = sdpa.quantize(states, dtype)
            calls[name] = partial(
                sdpa.attention, query, *values, key_scales=key_scales, value_scales=value_scales
            )
        wide, *others = median_seconds(calls, rounds=rounds, seconds=2 / shrink).values()
        shape = f"{batch} × {heads}/{key_heads} × {keys // shrink:,} × {dim}"  # noqa: RUF001
        yield shape, *(f"{wide / seconds:.2f}" for seconds in others)


def perplexity(shrink: int, rounds: int) -> Table:
    """Every key and value that a token sees has been through the cache."""
    model, passages = load(SMOLLM2), _text(PASSAGES, PASSAGE_TOKENS // shrink)
    yield "Cache", "Perplexity", "Over stock"
    found = {}
    for name, new_cache in _caches(model).items():
        losses = [
            _forward(model, name, text[None], new_cache(), labels=text[None]).loss
            for text in passages
        ]
        found[name] = math.exp(sum(losses) / len(losses))
        yield name, f"{found[name]:.3f}", f"{found[name] / found['stock'] - 1:+.2%}"


def decode(shrink: int, rounds: int) -> Table:
    """All caches start from the keys and values of one prefill."""
    model, prompt = load(SMOLLM2), _text(1, CACHED_TOKENS // shrink)
    filled = _forward(model, "float32", prompt, GrowingCache(model.config), logits_to_keep=1).cache
    caches = {name: new_cache() for name, new_cache in _caches(model).items()}
    for cache in caches.values():
        for index, layer in enumerate(filled.layers):
            cache.update(layer.keys, layer.values, index)

    def steps(name: str) -> None:
        for step in range(DECODE_STEPS):
            _forward(model, name, prompt[:, step, None], caches[name])
        caches[name].crop(-DECODE_STEPS)

    seconds = median_seconds({name: partial(steps, name) for name in caches}, rounds=rounds)
    yield "Cache", "Tokens/s", "Over stock", "MiB"
    for name, cache in caches.items():
        held = sum(_bytes_held(layer.keys) + _bytes_held(layer.values) for layer in cache.layers)
        speed_up = seconds["stock"] / seconds[name]
        yield name, f"{DECODE_STEPS / seconds[name]:.1f}", f"{speed_up:.2f}", f"{held / MIB:.0f}"


def batching(shrink: int, rounds: int) -> Table:
    """`generate_batch`, on prompts whose lengths are spread evenly up to the longest."""
    model: Any = load(SMOLLM2)
    longest = LONGEST_PROMPT // shrink
    prompts = [
        text[: math.ceil(longest * (index + 1) / PROMPTS)].tolist()
        for index, text in enumerate(_text(PROMPTS, longest))
    ]
    new_tokens = max(NEW_TOKENS // shrink, 2)
    greedy = transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1)
    pages = transformers.ContinuousBatchingConfig(num_blocks=4 * PROMPTS, max_batch_tokens=1024)
    generated = {}

    def generate(side: str) -> None:
        transformers.AttentionInterface.register("sdpa", sdpa_attention_forward)
        register(as_default=side == "ours")
        results = model.generate_batch(
            prompts, generation_config=greedy, continuous_batching_config=pages, progress_bar=False
        )
        generated[side] = [result.generated_tokens for result in results.values()]

    calls = {side: partial(generate, side) for side in ("stock", "ours")}
    seconds = median_seconds(calls, rounds=rounds, warm_up=False)
    yield "Attention", "New tokens/s", "Over stock", "Replies that equal stock's"
    for side, replies in generated.items():
        rate = sum(map(len, replies)) / seconds[side]
        alike = sum(reply in generated["stock"] for reply in replies)
        yield side, f"{rate:.1f}", f"{seconds['stock'] / seconds[side]:.2f}", f"{alike}"


def _text(passages: int, length: int) -> Tensor:
    """The tokens of Python's language reference, which every installation has."""
    words = " ".join("\n".join(topics[name] for name in sorted(topics)).split())
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(words).input_ids
    return torch.tensor(tokens[: passages * length]).view(passages, length)


def _caches(model: Any) -> dict[str, Callable[[], Any]]:
    ours = {"float32": None, **BYTES}
    return {"stock": partial(transformers.DynamicCache, config=model.config)} | {
        name: partial(GrowingCache, model.config, dtype=dtype) for name, dtype in ours.items()
    }


def _forward(model: Any, name: str, tokens: Tensor, cache: Any, **options: Any) -> Any:
    model.config._attn_implementation = "sdpa" if name == "stock" else "fused_attention"
    return model(tokens, cache=cache, **options)


def _bytes_held(states: Tensor) -> int:
    """Spare room included."""
    return getattr(states, "records", states).untyped_storage().nbytes()


def main() -> None:
    parts = {part.__name__: part for part in (kernel, perplexity, decode, batching)}
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=positive, default=3, help="timed turns (default: 3)")
    parser.add_argument("--shrink", type=positive, default=1, help="divide every length by this")
    options = parser.parse_args()

    register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for name in [options.only] if options.only else parts:
        with torch.no_grad(), sdpa.backend("cpu"):
            header, *rows = parts[name](options.shrink, options.rounds)
        for row in (header, ("---", *["---:"] * (len(header) - 1)), *rows):
            print("|", " | ".join(row), "|")
        print(flush=True)


if __name__ == "__main__":
    main()
