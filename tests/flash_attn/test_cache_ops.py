"""`rotary` and `cache_append`: the CPU kernels, and the torch code that serves other devices."""

import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from sdpa._ops import cache as _cache
from tests.support import machine
from tests.support.cache_cases import BAD_INDICES
from tests.support.compare import DTYPES, F32, assert_close, randn
from tests.support.sequence_oracle import assert_same_bits, int32, rotary_tables, rotate_one

each_rotary = pytest.mark.parametrize(
    "rotary", [_cache.ROTARY, _cache.rotary], ids=["cpu", "any device"]
)
each_append = pytest.mark.parametrize(
    "append", [_cache.APPEND, _cache.cache_append], ids=["cpu", "any device"]
)


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@each_rotary
@pytest.mark.parametrize("seed", range(32))
def test_rotary_matches_float64(rotary, seed):
    rng = random.Random(seed)
    dtype, dim, rows = DTYPES[seed % 4], rng.choice([2, 7, 128]), rng.choice([0, 1, 90])
    x, starts = randn(3, rows, 2, dim, dtype=dtype), [0, 100 - max(rows, 1), 4]
    tables = rotary_tables(100, rng.choice([0, 1, dim // 2, dim // 2]), rng.choice([dtype, F32]))
    interleaved, advance = rng.random() < 0.5, rng.random() < 0.5
    tensors = [rng.choice([t, strided(t)]) for t in (x, *tables, int32(starts))]

    with machine.threads(2):
        out = rotary(*tensors, interleaved, advance)

    assert out.dtype == dtype and out.is_contiguous()
    for got, sequence, start in zip(out, x.double(), starts, strict=True):
        positions = [start + advance * row for row in range(rows)]
        assert_close(got, rotate_one(sequence, *tables, positions, interleaved))


def test_any_device_rotary_gives_nan_outside_the_tables():
    x, tables = randn(3, 2, 1, 8), rotary_tables(5, 2, F32)
    is_nan = _cache.rotary(x, *tables, int32([-1, 3, 4])).isnan()
    assert torch.equal(
        is_nan, torch.tensor([[1, 0], [0, 0], [0, 1]])[..., None, None].expand_as(x) > 0
    )


@each_append
@pytest.mark.parametrize("seed", range(48))
def test_append_matches_a_loop(append, seed):
    rng = random.Random(seed)
    dtype, layout = DTYPES[seed % 4], ["basic", "indexed", "paged"][seed % 3]
    sequences, tokens, capacity = rng.randint(0, 4), rng.choice([0, 1, 9]), 24
    page = rng.choice([1, 3, 8]) if layout == "paged" else capacity
    entries = (sequences + 1) * capacity // page
    table = torch.arange(entries) if layout == "basic" else torch.randperm(entries)
    table = table.int().view(sequences + 1, -1)[:sequences]
    lengths = [rng.randint(0, capacity - tokens) for _ in range(sequences)]
    starts = [rng.choice([0, rng.randint(0, n + tokens)]) for n in lengths]
    k, v = randn(sequences, tokens, 2, 8, dtype=dtype), randn(sequences, tokens, 1, 3, dtype=dtype)
    caches = [randn(entries, page, *x.shape[2:], dtype=dtype) for x in (k, v)]
    tables = rotary_tables(capacity, 3, dtype) if rng.random() < 0.5 else (None, None)
    interleaved = rng.random() < 0.5

    want = [cache.clone() for cache in caches]
    for s, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        slots = range(length, length + tokens)
        keys = k[s] if tables[0] is None else rotate_one(k[s], *tables, slots, interleaved)
        for slot, key, value in zip(slots, keys, v[s], strict=True):
            if slot >= start:
                place = table[s, slot // page], slot % page
                want[0][place], want[1][place] = key, value

    caches = [rng.choice([cache, strided(cache)]) for cache in caches]
    index = table[:, 0] if layout == "indexed" else None
    table = table if layout == "paged" else None
    ends = append(*caches, k, v, int32(lengths), int32(starts), index, table, *tables, interleaved)

    assert ends.dtype == torch.int32 and ends.tolist() == [n + tokens for n in lengths]
    assert_close(caches[0], want[0])
    assert_same_bits(caches[1], want[1])


@pytest.mark.parametrize("order", [[0, 1], [1, 0], [1, 1]])
@pytest.mark.parametrize("indices", BAD_INDICES, ids=str)
def test_a_bad_index_writes_nothing(indices, order):
    caches, new = randn(2, 4, 4, 1, 4), randn(2, 2, 2, 1, 4)
    arguments = {n: int32(t)[order] for n, t in ({"cache_seqlens": [0, 0]} | indices).items()}
    arguments |= {"rotary_cos": torch.ones(6, 1), "rotary_sin": torch.zeros(6, 1)}
    want = caches.clone()

    with pytest.raises(RuntimeError):
        _cache.APPEND(*caches, *new, **arguments)
    assert_same_bits(caches, want)

    ends = _cache.cache_append(*caches, *new, **arguments)
    assert ends.tolist() == [_cache.BAD_LENGTH if bad else 2 for bad in order]
    if 0 in order:
        is_indirect = "block_table" in indices or "cache_batch_idx" in indices
        want[:, 0 if is_indirect else order.index(0), :2] = new[:, order.index(0)]
    assert_same_bits(caches, want)


@each_append
@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("k", torch.ones(2, 1, 1, 8)),
        ("k", torch.ones(2, 1, 2, 8).double()),
        ("v", torch.ones(2, 2, 2, 8)),
        ("v", torch.ones(2, 1, 2, 1)),
        ("v_cache", torch.zeros(1, 4, 2, 8).expand(2, -1, -1, -1)),
        ("rotary_cos", torch.ones(4, 2).half()),
        ("rotary_sin", torch.ones(3, 2)),
        ("rotary_sin", None),
        ("k_cache", torch.zeros(2, 4, 16)),
        ("v_cache", torch.zeros(2, 3, 2, 8)),
        ("v_cache", torch.zeros(2, 4, 2, 8).half()),
        ("cache_seqlens", int32([0])),
        ("cache_seqlens", torch.tensor([0, 1])),
        ("cache_leftpad", int32([0])),
        ("cache_batch_idx", int32([0])),
        ("block_table", int32([0, 1])),
        ("block_table", int32([[0]])),
    ],
)
def test_append_names_a_misfit_before_writing(append, name, bad):
    caches = torch.zeros(2, 2, 4, 2, 8)
    arguments = {"k_cache": caches[0], "v_cache": caches[1], "cache_seqlens": int32([0, 1])}
    arguments |= dict.fromkeys(["k", "v"], torch.ones(2, 1, 2, 8))
    arguments |= dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(4, 2))
    with pytest.raises(RuntimeError, match=rf"\b{name} must"):
        append(**arguments | {name: bad})
    assert not caches.any()


def append_arguments(**options):
    caches, new = (randn(4, 4, 2, 8), randn(4, 4, 2, 6)), (randn(2, 3, 2, 8), randn(2, 3, 2, 6))
    return (*caches, *new, int32([0, 1])), options


ALL_APPEND_OPTIONS = [
    {},
    {"cache_leftpad": int32([0, 1]), "cache_batch_idx": int32([3, 0])},
    {"block_table": int32([[2], [1]]), "rotary_cos": randn(4, 2), "rotary_sin": randn(4, 2)},
]


@pytest.mark.parametrize("options", ALL_APPEND_OPTIONS, ids=["basic", "indexed", "paged"])
def test_any_device_append_reads_no_value_on_the_host(options):
    arguments, options = append_arguments(**options)
    with FakeTensorMode(allow_non_fake_inputs=False) as mode:
        arguments, options = torch.utils._pytree.tree_map(mode.from_tensor, (arguments, options))
        assert _cache.cache_append(*arguments, **options).shape == (2,)


def test_other_devices_get_the_torch_code():
    for op in (_cache.ROTARY, _cache.APPEND):
        assert op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeExplicitAutograd)


@pytest.mark.parametrize("options", ALL_APPEND_OPTIONS, ids=["basic", "indexed", "paged"])
def test_opcheck_append(options):
    results = torch.library.opcheck(_cache.APPEND, *append_arguments(**options))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_rotary():
    x = randn(2, 4, 3, 8).transpose(1, 2)
    results = torch.library.opcheck(_cache.ROTARY, (x, *rotary_tables(9, 2, F32), int32([0, 6])))
    assert set(results.values()) == {"SUCCESS"}


def test_any_device_append_writes_nothing_for_a_query_past_the_tables():
    caches, new, tables = torch.zeros(2, 2, 4, 1, 4), randn(2, 2, 1, 1, 4), rotary_tables(3, 2, F32)
    options = dict(zip(("rotary_cos", "rotary_sin"), tables, strict=True), query_positions=3)
    assert _cache.cache_append(*caches, *new, int32([0, 1]), **options).tolist() == [1, -1]
    assert caches[:, 0].any() and not caches[:, 1].any()
