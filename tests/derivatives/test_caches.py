"""Derivatives through pages and batch indices: the formula, on the keys that each block sees."""

import random
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import sdpa
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.compare import F64, assert_close, leaf, randn
from tests.support.derivatives import SECOND, assert_same_derivative, formula_calls
from tests.support.quantized import BYTES
from tests.support.sequence_oracle import (
    assert_same_gradients,
    attend_each,
    int32,
    offsets,
    scatter_to_pages,
)
from tests.support.spying import FORWARD, names, operator_calls, peak_tensor_bytes

ROWS, KEYS, PAGE = [3, 0, 9, 2], [21, 5, 9, 0], 4


def paged(q, k, v, table, rows=ROWS, keys=KEYS, **options):
    lengths = offsets(rows), offsets(keys), max(rows), max(keys)
    return flash_attn_varlen_func(q, k, v, *lengths, block_table=table, **options)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("sdpa._core.row_blocks._SCORES_ON_CPU", 1)


@pytest.mark.parametrize("modes", ["r", "f", *SECOND])
@pytest.mark.parametrize(("left", "right"), [(-1, 0), (5, 2)])
def test_pages_with_nan_and_freed_entries_wherever_no_row_looks(on_cpu, modes, left, right):
    options = {"window_size": (left, right), "alibi_slopes": torch.rand(4, 4)}
    firsts = [0 if left < 0 else max(k - r - left, 0) for r, k in zip(ROWS, KEYS, strict=True)]
    seen = [range(*span) for span in zip(firsts, KEYS, strict=True)]
    pools, table = scatter_to_pages(random.Random(0), randn(2, 4, 24, 2, 8, dtype=F64), seen, PAGE)

    def exact(q, *pools):
        slots = [pool[table.clamp(0, len(pool) - 1)].flatten(1, 2).nan_to_num() for pool in pools]
        ks, vs = ([each[at, :length] for at, length in enumerate(KEYS)] for each in slots)
        return (torch.cat(next(attend_each(q.split(ROWS), ks, vs, **options))),)

    inputs = [randn(sum(ROWS), 4, 8, dtype=F64), *pools]
    with formula_calls() as formula:
        assert_same_derivative(lambda *x: (paged(*x, table, **options),), exact, modes, inputs)
    assert formula.called


def test_a_tangent_through_a_batch_index_that_repeats(on_cpu):
    entries, starts, ends = [2, 0, 2], [0, 3, 1], [7, 4, 9]
    tables = {"cache_batch_idx": entries, "cache_leftpad": starts, "cache_seqlens": ends}
    tables = {name: int32(numbers) for name, numbers in tables.items()}

    def ours(*inputs):
        return (flash_attn_with_kvcache(*inputs, window_size=(2, 1), **tables),)

    def exact(q, *caches):
        spans = list(zip(entries, map(slice, starts, ends), strict=True))
        ks, vs = ([cache[span] for span in spans] for cache in caches)
        return (torch.stack(next(attend_each(q, ks, vs, window_size=(2, 1)))),)

    with operator_calls() as calls:
        assert_same_derivative(ours, exact, "f", [randn(3, 2, 2, 8), *randn(2, 4, 9, 2, 8)])
    assert FORWARD in names(calls)


@pytest.mark.parametrize("byte", BYTES, ids=str)
def test_the_query_has_a_gradient_over_8_bit_pages(on_cpu, byte):
    q, table = leaf(randn(sum(ROWS), 2, 8)), torch.randperm(24).view(4, 6).int()
    (k, k_scales), (v, v_scales) = (sdpa.quantize(x, byte) for x in randn(2, 24, PAGE, 2, 8))
    out = paged(q, k, v, table, k_scales=k_scales, v_scales=v_scales)
    ks, vs = (
        [(x.float() * scales[..., None])[table[at]].flatten(0, 1)[:n] for at, n in enumerate(KEYS)]
        for x, scales in ((k, k_scales), (v, v_scales))
    )
    want = torch.cat(next(attend_each(q.split(ROWS), ks, vs)))
    assert_close(*[torch.autograd.grad(each.sin().sum(), q)[0] for each in (out, want)])


def mapped(attend):
    return lambda *x: torch.func.vmap(attend)(*[each[None] for each in x])[0]


def changed_in_place(attend):
    return lambda *x: attend(*x).mul_(1)


@pytest.mark.parametrize(
    "way", [mapped, changed_in_place, partial(torch.compile, backend="aot_eager", fullgraph=True)]
)
def test_gradients_of_pages_that_sequences_share(way):
    inputs = [leaf(x) for x in (randn(sum(ROWS), 2, 8), *randn(2, 3, PAGE, 2, 8))]
    lengths, table = (offsets(ROWS), offsets(KEYS), 9, 21), torch.randint(3, (4, 6)).int()

    def attend(*x):
        return flash_attn_varlen_func(*x, *lengths, block_table=table)

    with sdpa.backend("reference"):
        want = attend(*[each.double() for each in inputs])
    with sdpa.backend("cpu"):
        assert_same_gradients(way(attend)(*inputs), want, inputs)


def test_memory_is_linear(on_cpu):
    q, (k, v) = leaf(randn(1024, 1, 8)), map(leaf, randn(2, 256, PAGE, 1, 8))
    table = torch.randperm(256).int()[None]
    peak = peak_tensor_bytes(lambda: paged(q, k, v, table, [1024], [1024]).sum().backward())
    assert peak < 1024 * 1024


def append(new):
    q, caches = new.new_ones(new.shape), new.new_zeros(2, 1, 4, 2, 8)
    return flash_attn_with_kvcache(q, caches[0], caches[1], new, new, cache_seqlens=1)


def in_inference_mode(new):
    with torch.inference_mode():
        torch.func.jvp(append, (new,), (new,))


def with_duals(new, function=append):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(new, new.cos())))


@pytest.mark.parametrize(
    "ask",
    [
        in_inference_mode,
        torch.compile(with_duals, backend="eager"),
        partial(with_duals, function=torch.compile(append, backend="eager")),
    ],
    ids=["inference mode", "level inside", "level outside"],
)
def test_an_append_never_loses_a_tangent(ask):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="have no tangent"):
        ask(randn(1, 1, 2, 8))
