"""Derivatives under `activate()`, beside PyTorch's unfused path: `python -m bench.derivatives`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import sdpa
from bench.measure import median_seconds, peak_memory

SHAPE = (3, 1, 4, 2048, 64)


def attend(x: Tensor) -> Tensor:
    return scaled_dot_product_attention(x[0], x[1], x[2], is_causal=True)


def tangent(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return func.jvp(function, (x,), (torch.ones_like(x),))[1]


def gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return func.grad(lambda y: function(y).square().sum())(x)


JOBS = {
    "Gradient": partial(gradient, attend),
    "Tangent": partial(tangent, attend),
    "Gradient of a tangent": partial(gradient, partial(tangent, attend)),
    "Gradient of a gradient": partial(gradient, partial(gradient, attend)),
    "Tangent of a gradient": partial(tangent, partial(gradient, attend)),
    "Tangent of a tangent": partial(tangent, partial(tangent, attend)),
}


def unfused(job: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return job(x)


def main() -> None:
    x = torch.randn(SHAPE)
    print("| Derivative | Speed | Our memory | PyTorch's |\n| --- | ---: | ---: | ---: |")
    with sdpa.activate():
        for name, job in JOBS.items():
            calls = {"ours": partial(job, x), "theirs": partial(unfused, job, x)}
            seconds = median_seconds(calls, rounds=5)
            memory = " | ".join(f"{peak_memory(call) / 2**20:,.0f} MiB" for call in calls.values())
            print(f"| {name} | {seconds['theirs'] / seconds['ours']:.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
