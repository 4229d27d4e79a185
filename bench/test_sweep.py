"""Attention beside PyTorch's, over length, head dim, dtype, causality and pass.

Each problem is one pytest-benchmark group, in which the two libraries run one after the other.
Select with `-k`, as in `make bench ARGS='-k "float32 and dim64 and forward"'`.
"""

from contextlib import nullcontext

import pytest
import torch

import sdpa

HEADS = 8
LIBRARIES = {
    "pytorch": torch.nn.functional.scaled_dot_product_attention,
    "ours": sdpa.scaled_dot_product_attention,
}
# Matrix products per score: two in forward, and five more in backward.
PRODUCTS = {"forward": 2, "training": 7}


@pytest.mark.benchmark(min_rounds=3, max_time=0.5, warmup=True, warmup_iterations=1)
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("mode", PRODUCTS)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dim", [32, 64, 128], ids="dim{}".format)
@pytest.mark.parametrize("length", [128, 512, 2048], ids="length{}".format)
def test_attention(benchmark, length, dim, dtype, causal, mode, library):
    torch.manual_seed(0)
    # (batch, length, heads, dim) in memory, as a model's projections leave them.
    *inputs, grad_out = (
        torch.randn(1, length, HEADS, dim, dtype=getattr(torch, dtype)).transpose(1, 2)
        for _ in range(4)
    )
    inputs = [tensor.requires_grad_(mode == "training") for tensor in inputs]

    def step():
        out = LIBRARIES[library](*inputs, is_causal=causal)
        return torch.autograd.grad(out, inputs, grad_out) if mode == "training" else (out,)

    scores = HEADS * length * ((length + 1) / 2 if causal else length)
    benchmark.extra_info["flops"] = 2 * PRODUCTS[mode] * scores * dim
    benchmark.group = f"{mode} {dtype} {'causal' if causal else 'full'} {length} x {dim}"
    with sdpa.backend("cpu") if library == "ours" else nullcontext():
        results = benchmark(step)
    assert all(result.isfinite().all() for result in results)
