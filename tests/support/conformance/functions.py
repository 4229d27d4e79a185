"""Run a problem with a `score_mod` or a `block_mask` on a backend and on the oracle.

The oracle calls the same Python functions on whole float64 tensors, so it shares neither the
tracer nor any evaluator with the library.
"""

import math
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.attention.flex_attention import BlockMask

import sdpa
from tests.support import oracle
from tests.support.compare import F64, assert_close, assert_lse_close, leaf, randn
from tests.support.conformance.checks import QKV, next_dropout_keep

HIDDEN, PARTIAL, FULL = range(3)


def grid(*sizes):
    """Indices that broadcast against each other."""
    return torch.meshgrid(*[torch.arange(size) for size in sizes], indexing="ij")


def states_of(shown, block_size):
    """The state of each block of a (batch, heads, rows, keys) boolean tensor."""
    bands = [band.split(block_size[1], 3) for band in shown.split(block_size[0], 2)]
    states = [[b.any(3).any(2).int() + b.all(3).all(2).int() for b in band] for band in bands]
    return torch.stack([torch.stack(band, -1) for band in states], -2)


def block_mask(states, mask_mod, block_size, lengths):
    lists = []
    for state in (PARTIAL, FULL):
        is_listed = (states == state).int()
        lists += [is_listed.sum(3).int(), is_listed.argsort(dim=3, descending=True).int()]
    return BlockMask.from_kv_blocks(*lists, block_size, mask_mod, lengths)


def _exact(query, key, value, score_mod, shown, *, mask=None, softcap=None, **options):
    """`oracle.attention`, with our own scores in the place of its mask. It needs finite slopes."""
    indices = _, _, rows, keys = grid(*query.shape[:3], key.size(2))
    key = key.double().repeat_interleave(query.size(1) // key.size(1), 1)
    scores = query.double() @ key.mT * options.pop("scale", query.size(3) ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if (slopes := options.pop("alibi_slopes", None)) is not None:
        shift = 0 if options.get("align") == "top_left" else key.size(2) - query.size(2)
        scores = scores - slopes.double()[..., None, None] * (keys - rows - shift).abs()
    if score_mod is not None:
        scores = score_mod(scores, *indices).double()
    if mask is not None and mask.dtype == torch.bool:
        shown = shown & mask
    elif mask is not None:
        scores = scores + mask.double()
    scores = torch.where(shown, scores, -math.inf)
    return oracle.attention(query, key, value, mask=scores, scale=0.0, return_lse=True, **options)


def check_functions(
    backend,
    query,
    key,
    value,
    *,
    score_mod=None,
    mask_mod=None,
    block_size=(16, 16),
    states=None,
    captures=None,
    wrt=QKV,
    **options,
):
    """Compare the output, the LSE and the gradients of the arguments and captures in `wrt`.

    Both functions take a namespace of the `captures` first. The blocks' `states` follow from
    `mask_mod` unless they are given. Returns the backend's results, by name.
    """
    captures = captures or {}
    given = {"query": query, "key": key, "value": value, **options, **captures}
    ours = {name: backend.place(argument) for name, argument in given.items()}
    ours |= {name: leaf(ours[name]) for name in wrt}
    exact = given | {name: leaf(given[name], F64) for name in wrt}
    our_captures, exact_captures = (
        SimpleNamespace(**{name: each[name] for name in captures}) for each in (ours, exact)
    )
    our_call, exact_call = (
        {name: argument for name, argument in each.items() if name not in captures}
        for each in (ours, exact)
    )

    shape = (*query.shape[:3], key.size(2))
    shown = torch.ones(shape, dtype=torch.bool)
    if mask_mod is not None:
        indices = _, _, rows, keys = grid(*shape)
        shown = shown & mask_mod(exact_captures, *indices)
        states = states_of(shown, block_size) if states is None else states
        of_scores = states[:, :, rows[0, 0] // block_size[0], keys[0, 0] // block_size[1]]
        shown = (of_scores == FULL) | ((of_scores == PARTIAL) & shown)
        our_call["block_mask"] = block_mask(
            backend.place(states), partial(mask_mod, our_captures), block_size, shape[2:]
        )
    if score_mod is not None:
        our_call["score_mod"] = partial(score_mod, our_captures)
        score_mod = partial(score_mod, exact_captures)
    backend.require(**our_call, return_lse=True)

    if options.get("dropout_p"):
        exact_call["keep"] = next_dropout_keep(backend, shape, options["dropout_p"])
    got = sdpa.attention(**our_call, return_lse=True)
    want = _exact(**exact_call, score_mod=score_mod, shown=shown)
    assert got[0].dtype == query.dtype
    assert_close(got[0], want[0], query.dtype, "out")
    assert_lse_close(got[1], want[1], query.dtype)
    results = {"out": got[0], "lse": got[1]}

    if wrt:
        upstream = [randn(*each.shape, dtype=each.dtype) for each in got]
        gradients = partial(torch.autograd.grad, materialize_grads=True)
        grads = gradients(got, [ours[name] for name in wrt], list(map(backend.place, upstream)))
        wants = gradients(want, [exact[name] for name in wrt], [each.double() for each in upstream])
        for name, grad, want_grad in zip(wrt, grads, wants, strict=True):
            assert grad.dtype == given[name].dtype
            coarser = max(query.dtype, grad.dtype, key=lambda dtype: torch.finfo(dtype).eps)
            assert_close(grad, want_grad, coarser, f"grad_{name}")
            results[f"grad_{name}"] = grad
    return SimpleNamespace(**{name: each.detach().cpu() for name, each in results.items()})
