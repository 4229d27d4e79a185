"""Derivatives through pages and batch indices: kernels, on a copy of what the call sees."""

import random

import pytest
import torch

import sdpa
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.compare import F64, assert_close, leaf, randn
from tests.support.derivatives import SECOND, TANGENT, assert_same_derivative, formula_calls
from tests.support.quantized import BYTES
from tests.support.sequence_oracle import attend_each, int32, offsets, scatter_to_pages
from tests.support.spying import names, operator_calls, peak_tensor_bytes

ROWS, KEYS, PAGE = [3, 0, 9, 2], [21, 5, 9, 0], 4


def paged(q, k, v, table, rows=ROWS, keys=KEYS, **options):
    lengths = offsets(rows), offsets(keys), max(rows), max(keys)
    return flash_attn_varlen_func(q, k, v, *lengths, block_table=table, **options)


@pytest.mark.parametrize("modes", ["r", "f", *SECOND])
@pytest.mark.parametrize("left", [-1, 5])
def test_pages_with_nan_and_freed_entries_wherever_no_row_looks(on_cpu, modes, left):
    options = {"causal": True, "window_size": (left, 0), "alibi_slopes": torch.rand(4, 4)}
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
    assert not formula.called


def test_a_tangent_through_a_batch_index_that_repeats(on_cpu):
    entries, starts, ends = [2, 0, 2], [0, 3, 1], [7, 4, 9]
    tables = {"cache_batch_idx": entries, "cache_leftpad": starts, "cache_seqlens": ends}

    def ours(*inputs):
        return (flash_attn_with_kvcache(*inputs, **{n: int32(x) for n, x in tables.items()}),)

    def exact(q, *caches):
        spans = list(zip(entries, map(slice, starts, ends), strict=True))
        return (torch.stack(next(attend_each(q, *[[x[at] for at in spans] for x in caches]))),)

    with operator_calls() as calls:
        assert_same_derivative(ours, exact, "f", [randn(3, 2, 2, 8), *randn(2, 4, 9, 2, 8)])
    assert TANGENT in names(calls)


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


def test_a_page_that_is_seen_must_exist(on_cpu):
    q, (k, v) = leaf(randn(2, 1, 8)), randn(2, 3, PAGE, 1, 8)
    with pytest.raises(RuntimeError, match=r"block_table must hold indices in \[0, 3\), got -1"):
        paged(q, k, v, int32([[0, -1]]), [2], [5])


def test_memory_is_linear(on_cpu):
    q, (k, v) = leaf(randn(2048, 1, 8)), map(leaf, randn(2, 512, PAGE, 1, 8))
    table = torch.randperm(512).int()[None]
    peak = peak_tensor_bytes(lambda: paged(q, k, v, table, [2048], [2048]).sum().backward())
    assert peak < 2048 * 2048 / 2
