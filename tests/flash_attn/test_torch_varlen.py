"""`torch.nn.attention.varlen` on the CPU, under `activate()`."""

import inspect
import random

import pytest
import torch
from torch.nn.attention import varlen

import sdpa
from tests.support.compare import DTYPES, F32, F64, assert_close, assert_lse_close, leaf, randn
from tests.support.sequence_oracle import (
    assert_same_gradients,
    attend_packed,
    int32,
    offsets,
    scatter_to_pages,
)

ROWS, KEYS = [70, 0, 5, 3], [33, 4, 90, 0]
BOUNDS = offsets(ROWS), offsets(KEYS), max(ROWS), max(KEYS)


def needs(parameter):
    absent = parameter not in inspect.signature(varlen.varlen_attn).parameters
    return pytest.mark.skipif(absent, reason=f"this torch's varlen_attn has no {parameter}")


@pytest.fixture(autouse=True)
def activated():
    with sdpa.activate():
        yield


def inputs(dtype=F32, kv_heads=4):
    shapes = (sum(ROWS), 4), (sum(KEYS), kv_heads), (sum(KEYS), kv_heads)
    return [leaf(randn(*shape, 16, dtype=dtype)) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_float64(isa, dtype):
    qkv = inputs(dtype)
    out, lse = varlen.varlen_attn(*qkv, *BOUNDS, return_aux=varlen.AuxRequest(lse=True))
    want_out, want_lse = attend_packed(*qkv, ROWS, KEYS)
    assert lse.dtype == F32
    assert_close(out, want_out)
    assert_lse_close(lse, want_lse, F32 if dtype == F64 else dtype)
    assert_same_gradients(out, want_out, qkv)


@needs("enable_gqa")
@pytest.mark.parametrize("window", [(-1, 0), (7, 0), (3, 20), (-1, 2)], ids=str)
def test_window_scale_and_grouped_heads(isa, window):
    qkv = inputs(kv_heads=2)
    out = varlen.varlen_attn(*qkv, *BOUNDS, window_size=window, scale=0.4, enable_gqa=True)
    want, _ = attend_packed(*qkv, ROWS, KEYS, window_size=window, softmax_scale=0.4)
    assert_close(out, want)
    assert_same_gradients(out, want, qkv)


def test_gradcheck():
    def attend(q, k, v):
        return varlen.varlen_attn(q, k, v, offsets([3, 2]), offsets([1, 4]), 3, 4)

    assert torch.autograd.gradcheck(attend, [leaf(x) for x in randn(3, 5, 2, 3, dtype=F64)])


@needs("seqused_k")
@pytest.mark.parametrize("page", [None, 1, 24])
def test_cached_keys(isa, page):
    q, k, v = (x.detach() for x in inputs())
    want, _ = attend_packed(q, k, v, ROWS, KEYS, window_size=(-1, 0))
    dense = [torch.nn.utils.rnn.pad_sequence(x.split(KEYS), True, torch.nan) for x in (k, v)]
    if page is None:
        caches, table, cu_k = [x.flatten(0, 1) for x in dense], None, offsets([max(KEYS)] * 4)
    else:
        caches, table = scatter_to_pages(random.Random(0), dense, [range(n) for n in KEYS], page)
        cu_k = None
    arguments = q, *caches, offsets(ROWS), cu_k, max(ROWS), max(KEYS)
    options = {"seqused_k": int32(KEYS), "block_table": table, "window_size": (-1, 0)}

    assert_close(varlen.varlen_attn(*arguments, **options, num_splits=1), want)
    out = torch.full_like(q, torch.nan)
    assert varlen.varlen_attn_out(out, *arguments, **options) is out
    assert_close(out, want)


@needs("seqused_k")
@pytest.mark.parametrize(
    ("out", "seqused_k", "message"),
    [
        (torch.zeros(78, 4, 8), None, "out must be"),
        (torch.zeros(78, 4, 16), torch.tensor(KEYS), "seqused_k must be int32"),
        (torch.zeros(78, 4, 16), int32([34, 0, 0, 0]), "capacity 33, got 34"),
    ],
)
def test_bad_input_leaves_out_unwritten(out, seqused_k, message):
    with torch.no_grad(), pytest.raises(RuntimeError, match=message):
        varlen.varlen_attn_out(out, *inputs(), *BOUNDS, seqused_k=seqused_k)
    assert not out.any()


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)], ids=str)
def test_results_are_what_torch_tells_compilers_to_expect(order):
    qkv = [x.detach().permute(order).contiguous().permute(order) for x in inputs()]
    with torch.autocast("cpu"):
        out = varlen.varlen_attn(*[x.requires_grad_() for x in qkv], *BOUNDS)
    results = [out, *torch.autograd.grad(out.sum(), qkv)]
    assert [(x.dtype, x.stride()) for x in results] == [(F32, x.stride()) for x in [qkv[0], *qkv]]


def test_deactivate_switches_the_kernels_off():
    sdpa.deactivate()
    with pytest.raises(NotImplementedError, match="_flash_attention_forward"):
        varlen.varlen_attn(*inputs(), *BOUNDS)
