"""Errors against the oracle, beside those of the unfused path.

The unfused path is the formula in PyTorch's operations. As PyTorch's own does, it computes 16-bit
inputs in float32, and rounds each result once.
"""

import math

import torch

import sdpa
from tests.support import oracle
from tests.support.compare import F32, F64, leaf
from tests.support.conformance.checks import next_dropout_keep
from tests.support.inputs import band


def unfused_attention(
    query,
    key,
    value,
    *,
    causal=False,
    window=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout_p=0.0,
    keep=None,
):
    """`oracle.attention` for equal head counts, where every row sees a key."""
    rows, keys = query.size(-2), key.size(-2)
    scores = query.to(F32) @ key.to(F32).mT / math.sqrt(query.size(-1))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        distances = (torch.arange(keys) - torch.arange(keys - rows, keys)[:, None]).abs()
        scores = scores - alibi_slopes[:, None, None] * distances
    left, right = window or (keys, keys)
    visible = band(rows, keys, left - (keys - rows), (0 if causal else right) + keys - rows)
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., :keys]
    if dropout_p:
        weights = weights * keep / (1 - dropout_p)
    return (weights @ value.to(F32)).to(query.dtype)


def errors_beside_unfused(backend, inputs, grad_out, **options):
    """For `out`, dQ, dK and dV: (label, our errors, those of the unfused path)."""

    def results(function, tensors, upstream, options):
        out = function(*tensors, **options)
        return [
            t.detach().to("cpu", F64) for t in (out, *torch.autograd.grad(out, tensors, upstream))
        ]

    placed = [leaf(backend.place(tensor)) for tensor in inputs]
    placed_options = {name: backend.place(option) for name, option in options.items()}
    backend.require(*placed, **placed_options)
    if dropout_p := options.get("dropout_p"):
        shape = (*inputs[0].shape[:-1], inputs[1].size(-2))
        options["keep"] = next_dropout_keep(backend, shape, dropout_p)
    ours = results(sdpa.attention, placed, backend.place(grad_out), placed_options)
    unfused = results(unfused_attention, list(map(leaf, inputs)), grad_out, options)
    exact = results(oracle.attention, [leaf(t, F64) for t in inputs], grad_out.double(), options)
    labels = "out", "dQ", "dK", "dV"
    return [
        (label, our - want, their - want)
        for label, our, their, want in zip(labels, ours, unfused, exact, strict=True)
    ]
