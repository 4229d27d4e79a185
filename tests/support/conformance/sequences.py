"""Sequences laid out in every way that the operators take, each beside its dense self."""

import math
from dataclasses import dataclass

import torch

from sdpa._core.problem import Problem
from sdpa._dispatch.plan import attend
from tests.support import oracle
from tests.support.compare import F64, assert_close, assert_lse_close, leaf, randn
from tests.support.conformance.checks import QKV
from tests.support.sequence_oracle import int32, offsets, scatter_to_pages

HEADS, KV_HEADS, DIM = 4, 2, 32
KEY_LAYOUTS = ("packed", "trimmed", "indexed", "paged", "packed_pages")
SPARE = 3  # Rows and slots that no sequence owns. They hold NaN.


@dataclass
class Batch:
    arguments: dict  # Of a Problem.
    # For each sequence, where its rows lie in the query and its keys in `dense_key`.
    rows: list[tuple[int, slice]]
    keys: list[tuple[int, slice]]
    dense_key: torch.Tensor
    dense_value: torch.Tensor

    def is_differentiable(self):
        return not self.arguments.keys() & {"block_table", "cache_index"}


def _filled(batch, heads, length, places, dtype):
    tensor = torch.full((batch, length, heads, DIM), math.nan, dtype=dtype).transpose(1, 2)
    for entry, part in places:
        tensor[entry, :, part] = randn(heads, part.stop - part.start, DIM, dtype=dtype)
    return tensor


def _end_to_end(lengths):
    starts = offsets(lengths).tolist()
    return [(0, slice(start, start + n)) for start, n in zip(starts, lengths, strict=False)]


def lay_out(rng, rows, keys, layout, dtype, page=16):
    """`rows` is a list of lengths to pack, or the one length of a dense query."""
    count, arguments = len(keys), {}
    if isinstance(rows, int):
        row_places, query_shape = [(s, slice(0, rows)) for s in range(count)], (count, HEADS, rows)
    else:
        row_places, query_shape = _end_to_end(rows), (1, HEADS, sum(rows) + SPARE)
        arguments |= {"cu_seqlens_q": offsets(rows), "max_rows": rng.choice([0, max(rows)])}

    if "packed" in layout:
        starts = [0] * count
        arguments |= {"cu_seqlens_k": offsets(keys), "max_keys": rng.choice([0, max(keys)])}
    else:
        starts = [rng.randint(0, 40) for _ in keys]
        arguments |= {"key_starts": int32(starts), "key_ends": int32(starts) + int32(keys)}
    entries = list(range(count))
    if layout == "indexed":
        entries = rng.sample(range(count + 1), count)
        arguments["cache_index"] = int32(entries)
    key_places = [(e, slice(s, s + n)) for e, s, n in zip(entries, starts, keys, strict=True)]
    if layout == "packed":
        key_places = _end_to_end(keys)
    batch, slots = (max(at) + 1 for at in zip(*[(e, s.stop) for e, s in key_places], strict=True))
    stored = dense = [_filled(batch, KV_HEADS, slots + SPARE, key_places, dtype) for _ in "kv"]
    if "page" in layout:
        used = [range(part.start, part.stop) for _, part in key_places]
        pools, table = scatter_to_pages(rng, [t.transpose(1, 2) for t in dense], used, page)
        stored, arguments["block_table"] = [pool.transpose(1, 2) for pool in pools], table
    arguments |= dict(zip(QKV, (_filled(*query_shape, row_places, dtype), *stored), strict=True))
    return Batch(arguments, row_places, key_places, *dense)


def run(backend, arguments, wrt=()):
    """`(out, lse, leaves)` of a Problem with these fields, through the dispatcher."""
    placed = {name: backend.place(value) for name, value in arguments.items()}
    leaves = {name: leaf(placed[name]) for name in wrt}
    with backend.may_decline():
        out, lse = attend(Problem(**placed | leaves, return_lse=True))
    return out, lse, list(leaves.values())


def oracle_options(options, sequence, shape):
    """A Problem's `options` in the oracle's words, for one sequence's (heads, rows, keys)."""
    sides = (options.get(name, -1) for name in ("window_left", "window_right"))
    translated = {
        "window": [None if side < 0 else side for side in sides],
        "align": "bottom_right" if options.get("bottom_right") else "top_left",
    }
    translated |= {
        name: options[name] for name in options.keys() & {"softcap", "diagonal", "sinks"}
    }
    if "alibi_slopes" in options:
        translated["alibi_slopes"] = options["alibi_slopes"][sequence]
    if "dropout_p" in options:
        place = [options.get(f"{axis}_offset", 0) for axis in ("batch", "head", "row", "key")]
        place[0] += sequence
        keep = oracle.dropout_keep(options["seed"], (1, *shape), options["dropout_p"], place)
        translated |= {"dropout_p": options["dropout_p"], "keep": keep[0]}
    return translated


def check_batch(backend, batch, *, backward=True, **options):
    """Compare every result, and the gradients if there are any, with each sequence run alone."""
    dtype = batch.arguments["query"].dtype
    wrt = [*QKV, *options.keys() & {"sinks"}] if backward and batch.is_differentiable() else []
    out, lse, leaves = run(backend, batch.arguments | options, wrt)

    dense = batch.arguments["query"], batch.dense_key, batch.dense_value
    exact = query, key, value = [leaf(tensor, F64) for tensor in dense]
    if "sinks" in options:
        options["sinks"] = leaf(options["sinks"], F64)
        exact = [*exact, options["sinks"]]
    want_out = torch.zeros(query.shape, dtype=F64)
    want_lse = torch.full(query.shape[:3], -math.inf, dtype=F64)
    for sequence, ((b, rows), (e, keys)) in enumerate(zip(batch.rows, batch.keys, strict=True)):
        shape = HEADS, rows.stop - rows.start, keys.stop - keys.start
        want_out[b, :, rows], want_lse[b, :, rows] = oracle.attention(
            query[b, :, rows],
            key[e, :, keys],
            value[e, :, keys],
            return_lse=True,
            **oracle_options(options, sequence, shape),
        )
    assert_close(out, want_out, dtype, "out")
    assert_lse_close(lse, want_lse, dtype)
    if wrt:
        upstream = randn(*out.shape, dtype=dtype).to(out.dtype), randn(*lse.shape, dtype=lse.dtype)
        grads = torch.autograd.grad((out, lse), leaves, list(map(backend.place, upstream)))
        wants = torch.autograd.grad((want_out, want_lse), exact, [g.double() for g in upstream])
        for name, grad, want in zip(wrt, grads, wants, strict=True):
            assert_close(grad, want, dtype, f"grad_{name}")
    return out
