"""What is particular to the CUDA kernels. The conformance suite checks the rest."""

import random
from itertools import product

import pytest
import torch

import sdpa
from gen.variants.cuda import HEAD_DIMS
from sdpa.flash_attn import flash_attn_func
from tests.support.compare import BF16, F16, F32, assert_close, leaf, randn
from tests.support.conformance.checks import QKV, check
from tests.support.conformance.sequences import check_batch, lay_out, run
from tests.support.emulator.backends import BACKENDS
from tests.support.emulator.build import needs_emulator
from tests.support.emulator.device import emulated, unchecked
from tests.support.imagined_gpu import A10, A100, H100
from tests.support.inputs import qkv

pytestmark = needs_emulator

EMULATED = BACKENDS[0]
EVERY_OPTION = {"softcap": 2.0, "alibi_slopes": torch.tensor([0.02]), "dropout_p": 0.2}


@pytest.fixture(autouse=True)
def counts():
    with emulated() as counts, sdpa.backend("cuda"):
        yield counts


def gradients(attend, inputs):
    leaves = [leaf(tensor) for tensor in inputs]
    return torch.autograd.grad(attend(*leaves), leaves, inputs[0])


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["basic", "options"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    ("dim", "gpu"),
    [*product(HEAD_DIMS, (A100, A10)), (256, H100)],
    ids=lambda each: getattr(each, "architecture", None),
)
def test_every_variant_is_right_and_free_of_bank_conflicts(dim, dtype, options, gpu):
    with emulated(gpu, backwards=gpu is A10) as counts:
        check(
            EMULATED, *qkv(140, 270, dim, dtype, heads=1), causal=True, return_lse=True, **options
        )
        check(EMULATED, *qkv(3, 530, dim, dtype, heads=1), wrt=(), return_lse=True, **options)
    assert counts.matrix_loads > 0 and counts.bank_conflicts == 0


@pytest.mark.parametrize(("window", "share"), [((None, 0), 5 / 8), ((100, 0), 7 / 16)], ids=str)
def test_hidden_tiles_are_skipped_in_both_passes(counts, window, share):
    inputs = qkv(512, 512, 64, F16, heads=1)  # Four tiles each way.
    gradients(sdpa.attention, inputs)
    unmasked, counts.products = counts.products, 0
    gradients(lambda *leaves: sdpa.attention(*leaves, window=window), inputs)
    assert counts.products == share * unmasked


@pytest.mark.parametrize(("gpu", "keys_per_tile"), [(A100, 64), (A10, 32)], ids=["sm80", "sm86"])
def test_prefill_takes_a_tile_of_which_two_fit_a_multiprocessor(gpu, keys_per_tile):
    with emulated(gpu) as counts:
        sdpa.attention(*qkv(128, 1, 128, F16, heads=1))
    assert counts.products == 2 * 128 * 128 * keys_per_tile // (16 * 8 * 16)


@pytest.mark.parametrize("window_left", [-1, 400])
@pytest.mark.parametrize("page", [128, 200, 256])
def test_tiles_that_lie_in_one_page(page, window_left):
    batch = lay_out(random.Random(0), [1, 3], [900, 512], "packed_pages", F16, page)
    check_batch(EMULATED, batch, bottom_right=True, window_left=window_left, window_right=0)


def test_decode_reads_the_keys_once_for_a_group_of_heads(counts):
    sdpa.attention(*qkv(1, 900, 64, F16, heads=1))
    alone, counts.matrix_loads = counts.matrix_loads, 0
    sdpa.attention(*qkv(1, 900, 64, F16, heads=16, kv_heads=1))
    assert counts.matrix_loads == alone


@pytest.mark.parametrize(("batch", "launches"), [(1, 2), (8, 1)])
def test_decode_splits_its_keys_only_to_fill_the_device(counts, batch, launches):
    check(EMULATED, *qkv(1, 900, 64, F16, batch=batch, heads=1), wrt=())
    assert counts.launches == launches


def test_more_splits_than_a_warp_has_lanes():
    batch = lay_out(random.Random(0), 1, [9000, 70], "trimmed", F16)
    check_batch(EMULATED, batch, backward=False, num_splits=70, sinks=randn(4))


@pytest.mark.parametrize("multiprocessors", [1, 4, 108])
@pytest.mark.parametrize(("key_heads", "value_heads"), [(1, 1), (2, 1), (2, 4)])
def test_grouped_gradients_in_runs_of_any_length(multiprocessors, key_heads, value_heads):
    query, key, value = qkv(70, 300, 32, F16, heads=8)
    with emulated(multiprocessors=multiprocessors):
        check(EMULATED, query, key[:, :key_heads], value[:, :value_heads], dropout_p=0.1)


def with_torchs_switch(*inputs):
    torch.use_deterministic_algorithms(True)
    try:
        return flash_attn_func(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)


def with_the_argument(*inputs):
    return flash_attn_func(*inputs, deterministic=True)


@pytest.mark.parametrize("attend", [with_torchs_switch, with_the_argument, flash_attn_func])
def test_only_deterministic_gradients_ignore_the_order_of_blocks(attend):
    inputs = [tensor.transpose(1, 2) for tensor in qkv(200, 1100, 64, F16, heads=2, kv_heads=1)]
    results = []
    for backwards in (False, True):
        with emulated(backwards=backwards):
            results.append(gradients(attend, inputs))
    assert all(map(torch.equal, *results)) == (attend is not flash_attn_func)
    for got, want in zip(results[0], gradients(flash_attn_func, inputs), strict=True):
        assert_close(got, want)


# Two sequences of 30 and 150 keys: (layout, table, the place in it, a value that spoils the last).
BAD_VALUES = {
    "length of -1": ("trimmed", "key_ends", 1, -1),
    "length past the cache": ("trimmed", "key_ends", 1, 2**31 - 1),
    "negative start": ("trimmed", "key_starts", 1, -1),
    "start past the end": ("trimmed", "key_starts", 1, 999),
    "negative entry": ("indexed", "cache_index", 1, -1),
    "entry past the cache": ("indexed", "cache_index", 1, 10**9),
    "negative page": ("paged", "block_table", (1, 3), -1),
    "page past the pool": ("paged", "block_table", (1, 9), 10**9),
    "length past the pages": ("packed_pages", "cu_seqlens_k", 2, 10**6),
    "falling key offsets": ("packed", "cu_seqlens_k", 2, 29),
    "keys past the tensor": ("packed", "cu_seqlens_k", 2, 10**9),
    "rows past the tensor": ("packed", "cu_seqlens_q", 2, 10**9),
}


@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize("fault", BAD_VALUES)
def test_a_bad_table_value_gives_nan_to_its_sequence_alone(fault, rows, num_splits):
    layout, name, place, value = BAD_VALUES[fault]
    batch = lay_out(random.Random(0), [rows, rows], [30, 150], layout, F16)
    # The window leaves most keys unread, and the sequence must be NaN all the same.
    arguments = batch.arguments | {"num_splits": num_splits, "window_right": 0}
    # A page counts only if some row sees it. Most rows do not see the last one.
    arguments["bottom_right"] = name == "block_table"
    wrt = QKV if rows > 2 and batch.is_differentiable() else ()
    table, upstream = arguments[name], randn(*arguments["query"].shape, dtype=F16)

    def results(values):
        with unchecked(table, values):
            out, lse, leaves = run(EMULATED, arguments, wrt)
        if not wrt:
            return out, lse
        with unchecked(table, values):
            return out, lse, torch.autograd.grad(out, leaves, upstream)[0]

    spoilt = table.clone()
    spoilt[place] = value
    for got, want in zip(results(spoilt), results(table.clone()), strict=True):
        assert torch.equal(got[:, :, :rows], want[:, :, :rows])
        assert got[:, :, rows : 2 * rows].isnan().all()


@pytest.mark.parametrize("wrt", [(), QKV], ids=["decode", "training"])
def test_a_sequence_longer_than_max_rows_is_nan_beyond_the_grid_too(wrt):
    arguments = lay_out(random.Random(0), [60] * 5, [9] * 5, "packed", F16).arguments
    table, all_in_one = arguments["cu_seqlens_q"], [0, 0, 0, 0, 0, 300]
    with unchecked(table, all_in_one):
        out, lse, leaves = run(EMULATED, arguments, wrt)
    with unchecked(table, all_in_one):
        grads = torch.autograd.grad(out, leaves[0], torch.ones_like(out)) if wrt else ()
    for result in (out, lse, *grads):
        assert result[:, :, :300].isnan().all()


def test_float32_upstream_and_output_in_any_layout():
    inputs = qkv(40, 50, 32, F16)
    operators = torch.ops.sdpa_emulated
    out, *statistics = operators.attention_forward(*inputs, 0.2, for_backward=True)
    upstream = randn(*out.shape, dtype=F16)

    def backward(upstream, out):
        return operators.attention_backward(upstream, None, out, *statistics, False, *inputs, 0.2)

    widened = (tensor.float().mT.contiguous().mT for tensor in (upstream, out))
    assert all(map(torch.equal, backward(*widened), backward(upstream, out)))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(axis):
    # Only the pages that hold the two parts are ever touched.
    shape, strides = [1, 1, 40, 32], [0, 0, 32, 1]
    shape[axis], strides[axis] = 2, 2**31 + 64
    storage = torch.empty(2**31 + 8192, dtype=BF16)
    spread = [storage.as_strided(shape, strides, 2048 * i).copy_(randn(*shape)) for i in range(3)]
    check(EMULATED, *spread)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (qkv(2, 2, 32, F32), {}, r"built for \(.*float16 64.*\).* got float32 32"),
        (qkv(2, 2, 40, F16), {}, "head dim .* got float16 40"),
        (qkv(2, 2, 32, F16, value_dim=64), {}, "value must have the key's dim 32 .* got 64"),
        (qkv(2, 2, 32, F16), {"mask": torch.zeros(1, 1, 2, 2)}, "the CUDA kernels take no mask"),
        (
            [
                t.expand(1, 2, n, 32)
                for t, n in zip(qkv(1, 1, 32, F16), (1, 2**30, 2**30), strict=True)
            ],
            {},
            "up to 1073740800 key slots, got 1073741824",
        ),
    ],
)
def test_the_operator_refuses_what_its_kernels_lack(counts, inputs, options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.ops.sdpa_emulated.attention_forward(*inputs, 1.0, **options)
    assert counts.launches == 0


def test_the_kernels_pass_the_self_check():
    inputs = qkv(2, 2, 64, BF16)
    with emulated(trusted=False) as counts:
        assert sdpa.explain(*inputs).backend == "cuda"
    assert counts.products > 0
