"""Score functions and block masks, beside compiled FlexAttention and beside a dense mask."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import sdpa
from bench.peers import BASELINE, OURS, compiled_flex
from bench.speed import TOLERANCES, Record, distance, time_in_turns
from bench.workload import Step, Workload
from sdpa.flex_attention import create_block_mask, flex_attention

Function = Callable[..., Tensor]
PREFILL, DECODE = (
    Workload(1, 4, 2304, 64),
    Workload(1, 16, 8, 128, keys=8192, kv_heads=4, cached=True),
)


class Variant(NamedTuple):
    name: str
    workload: Workload
    score_mod: Function | None = None
    mask_mod: Function | None = None
    learned: tuple[Tensor, ...] = ()
    is_bias: bool = True  # Whether the function only adds to the score, as a mask tensor can.

    def __str__(self) -> str:
        return f"{self.name}, {self.workload}"


def variants(quick: bool) -> Iterator[Variant]:
    prefill, decode = (each.shrunk() if quick else each for each in (PREFILL, DECODE))
    for workload in (prefill, replace(prefill, training=True)):
        yield from _prefill_variants(workload)
    cached = decode.keys - decode.rows
    # A binary tree of draft tokens, numbered from 1: a token's ancestors are its leading bits.
    token = torch.arange(1, decode.rows + 1)
    ancestors = (token[:, None, None] >> torch.arange(8) == token[:, None]).any(-1)

    def tree(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j < cached) | ancestors[i, (j - cached).clamp(min=0)]

    yield Variant("Speculation tree", decode, None, tree)


def _prefill_variants(workload: Workload) -> Iterator[Variant]:
    length, side = workload.rows, math.isqrt(workload.rows)
    document = torch.arange(length) * 8 // length
    slopes = 0.5 ** torch.arange(2.0, 2 + workload.heads)
    table = torch.randn(workload.heads, 2 * length, requires_grad=workload.training)
    buckets = torch.randn(workload.heads, 32, requires_grad=workload.training)

    def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return i >= j

    def documents(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (document[i] == document[j]) & (i >= j)

    def neighbours(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((i // side - j // side).abs() <= 3) & ((i % side - j % side).abs() <= 3)

    def by_bucket(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + buckets[h, (2.5 * ((i - j).abs() + 1.5).log2()).long().clamp(max=31)]

    variant = partial(Variant, workload=workload)
    yield variant("Causal documents", mask_mod=documents)
    yield variant("7 x 7 neighbourhoods", mask_mod=neighbours)
    yield variant(
        "Causal softcap",
        score_mod=lambda s, b, h, i, j: 20 * (s / 20).tanh(),
        mask_mod=causal,
        is_bias=False,
    )
    yield variant(
        "Causal ALiBi", score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j), mask_mod=causal
    )
    yield variant(
        "Bias by distance",
        score_mod=lambda s, b, h, i, j: s + table[h, i - j + length],
        learned=(table,),
    )
    yield variant("Causal bias by bucket", score_mod=by_bucket, mask_mod=causal, learned=(buckets,))


def steps_of(variant: Variant) -> dict[str, Step]:
    workload, (query, key, value, _, grad_out) = variant.workload, variant.workload.inputs()
    sizes = workload.rows, workload.keys
    blocks = variant.mask_mod and create_block_mask(variant.mask_mod, None, None, *sizes, "cpu")
    heads, rows, keys = map(torch.arange, (workload.heads, *sizes))
    indices = torch.tensor(0), heads[:, None, None], rows[:, None], keys

    def dense_mask() -> Tensor:
        visible = variant.mask_mod(*indices) if variant.mask_mod else torch.tensor(True)
        if variant.score_mod is None:
            return visible
        return torch.where(visible, variant.score_mod(torch.zeros(()), *indices), -math.inf)[None]

    # A bias that learns changes at each step, so making it is part of the step.
    learns = workload.training and variant.learned
    fixed_mask = None if learns else dense_mask()

    def with_mask(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Tensor:
        mask = dense_mask() if learns else fixed_mask
        return scaled_dot_product_attention(query, key, value, mask, enable_gqa=enable_gqa)

    def step(attend: Callable[..., Tensor], *functions: Any) -> Step:
        def run() -> tuple[Tensor, ...]:
            out = attend(query, key, value, *functions, enable_gqa=workload.grouped)
            leaves = (query, key, value, *variant.learned)
            return (
                (out.detach(), *torch.autograd.grad(out, leaves, grad_out))
                if workload.training
                else (out,)
            )

        return run

    steps = {OURS: step(flex_attention, variant.score_mod, blocks)}
    if not workload.training:
        steps["flex"] = step(compiled_flex(), variant.score_mod, blocks)
    if variant.is_bias:
        steps[BASELINE] = step(with_mask)
    return steps


def compare(variant: Variant, peers: list[str], seconds: float) -> Record:
    with sdpa.backend("cpu"):
        steps = {name: step for name, step in steps_of(variant).items() if name in peers}
        for name, step in steps.items():
            if (apart := distance(step(), steps[OURS]())) > TOLERANCES["float32"]:
                raise RuntimeError(
                    f"{variant.name}: our result differs from {name}'s by {apart:.1e}"
                )
        samples = time_in_turns({**steps}, seconds)
    return {
        "name": variant.name,
        "workload": asdict(variant.workload),
        "seconds": {name: statistics.median(times) for name, times in samples.items()},
        "samples": samples,
    }
