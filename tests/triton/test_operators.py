"""What the conformance suite leaves out: direct calls, launch decisions and the test rig itself."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils.flop_counter import FlopCounterMode
from triton.runtime.jit import JITFunction

import sdpa
from sdpa._backends.triton import TRITON
from sdpa._core.problem import Problem
from sdpa._kernels.configs import SMALLEST
from tests.support import oracle
from tests.support.bad_arguments import FAULTS, valid_arguments
from tests.support.compare import BF16, F16, F32, F64, assert_close, leaf, randn
from tests.support.conformance.backend import Backend
from tests.support.conformance.checks import QKV, check
from tests.support.imagined_gpu import A10, H100, MI300X
from tests.support.inputs import qkv
from tests.support.operators import SCALE
from tests.support.sequence_oracle import int32
from tests.support.triton.interpreter import interpreted

FORWARD, BACKWARD = TRITON.operators.forward, TRITON.operators.backward

BACKEND = Backend("triton", "triton", dtypes=(F32, F16, BF16), complete=True)


def test_schemas_are_those_of_the_cpu_operators():
    for ours, name in ((FORWARD, "attention_forward"), (BACKWARD, "attention_backward")):
        model = str(getattr(torch.ops.sdpa, name).default._schema)
        assert str(ours._schema) == model.replace(name, f"triton_{name}")


def test_fakes_and_autograd_agree_with_the_kernels(launches):
    query, key, value = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in qkv(5, 7, batch=2))
    arguments = *map(leaf, (query, key, value)), SCALE, leaf(randn(1, 2, 5, 7))
    torch.library.opcheck(FORWARD, arguments, {"sinks": leaf(randn(2))})


def test_importing_sdpa_and_calling_it_on_the_cpu_leaves_triton_alone():
    program = (
        "import sys, torch, sdpa; x = torch.ones(1, 1, 2, 8); sdpa.explain(x, x, x);"
        "sdpa.attention(x, x, x); sys.exit('triton' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_direct_call_needs_a_gpu_and_a_dtype_of_the_kernels():
    with pytest.raises(RuntimeError, match=r"query must be on a GPU.*got cpu"):
        FORWARD(*qkv(2, 2), SCALE)
    with interpreted():
        with pytest.raises(RuntimeError, match=r"query must be float16.*got torch.float64"):
            FORWARD(*qkv(2, 2, dtype=F64), SCALE)
        with pytest.raises(RuntimeError, match=r"head dims up to 256, or .* got 513 and 513"):
            FORWARD(*qkv(2, 2, 513, F16), SCALE)


@pytest.mark.parametrize(("name", "values", "others"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_what_the_cpu_refuses_is_refused_by_name_or_else_is_an_index(
    name, values, others, launches
):
    for value in values:
        try:
            out, _, _ = FORWARD(**valid_arguments() | others | {name: value})
        except RuntimeError as error:
            assert name in str(error) and not launches
        else:
            assert launches[0][0] == "locate_sequences"
            # A sequence whose rows have been lost has nowhere to put its NaN.
            assert out.isnan().any() or name == "cu_seqlens_q"
            launches.clear()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("grad_out", torch.zeros(2, 4, 5, 7)),
        ("out", torch.zeros(2, 4, 5, 8, dtype=F16)),
        ("row_max", torch.zeros(2, 4, 6)),
        ("row_sum", torch.zeros(2, 4, 5, dtype=F64)),
        ("grad_lse", torch.zeros(2, 4)),
        ("needs_mask_grad", True),
        ("cache_index", int32([0, 0])),
    ],
)
def test_backward_refuses_by_name(name, value, launches):
    like_out, per_row = torch.zeros(2, 4, 5, 8), torch.zeros(2, 4, 5)
    saved = {"grad_out": like_out, "out": like_out, "row_max": per_row, "row_sum": per_row}
    saved |= {"grad_lse": None, "needs_mask_grad": False}
    with pytest.raises(RuntimeError, match=name):
        BACKWARD(**saved | valid_arguments() | {name: value})
    assert not launches


def test_a_tensor_whose_storage_was_freed_is_refused(launches):
    arguments = valid_arguments()
    arguments["key"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"key needs \d+ bytes of storage, got 0"):
        FORWARD(**arguments)


def test_what_only_the_operator_handles_does_not_bypass_it(launches):
    query, key, value = qkv(2, 5)
    want = sdpa.attention(query, key, value, window=(2, 0), scale=2.0)
    negated = torch.complex(key, -key).conj().imag
    assert negated.is_neg()
    assert torch.equal(sdpa.attention(query, negated, value, window=(2, 0), scale=2), want)
    odd_numbers = {"window": (np.int64(2), 0), "scale": np.float32(2)}
    assert torch.equal(sdpa.attention(query, key, value, **odd_numbers), want)
    with FlopCounterMode(display=False) as flops:
        sdpa.attention(query, key, value)
    assert flops.get_total_flops() > 0
    key.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match=r"key needs \d+ bytes of storage, got 8"):
        sdpa.attention(query, key, value)


def test_inference_is_checked_once(launches, monkeypatch):
    monkeypatch.delattr("sdpa._backends.triton.check_forward")
    check(BACKEND, *qkv(2, 5), wrt=())


def test_a_sequence_longer_than_max_rows_is_nan_in_every_row(launches):
    offsets = int32([0, 3, 203])
    out, _, _ = FORWARD(
        *qkv(203, 203), SCALE, cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_rows=20
    )
    assert out[:, :, :3].isfinite().all() and out[:, :, 3:].isnan().all()


def test_offsets_beyond_32_bits(launches):
    # Only the pages that hold the three rows are ever touched.
    stride = 2**30 + 64
    spread = torch.empty(2 * stride + 16, dtype=F16).as_strided((1, 1, 3, 16), (0, 0, stride, 1))
    spread.copy_(randn(1, 1, 3, 16))
    check(BACKEND, spread, spread, spread)


def test_decode_reads_each_key_head_once_and_splits_to_fill_the_gpu(launches):
    check(BACKEND, *qkv(1, 1100, dtype=F16, heads=8, kv_heads=2), wrt=())
    assert [launch[:2] for launch in launches] == [("decode", (2 * 4,)), ("combine", (8,))]


def test_splits_are_merged_in_steps(products, launches):
    query, key, value = qkv(1, 20 * SMALLEST.keys, heads=1)
    key[:, :, -1] = 2 * query[:, :, 0]  # The last step raises the maximum.
    out, _, _ = FORWARD(query, key, value, SCALE, num_splits=20)
    assert launches[0][:2] == ("decode", (20,))
    assert_close(out, oracle.attention(query, key, value, scale=SCALE))


@pytest.mark.parametrize(
    ("options", "tiles"), [({}, 16), ({"causal": True}, 10), ({"window": (8, 0)}, 7)], ids=str
)
def test_hidden_tiles_are_skipped(options, tiles, products):
    length = 4 * SMALLEST.rows
    sdpa.attention(*map(leaf, qkv(length, length, heads=1)), **options).sum().backward()
    assert len(products) == tiles * (2 + 7)  # Forward's and backward's.


@pytest.fixture
def repeatable_cells(launches, monkeypatch):
    """Turns determinism on. Gives the address of every atomic addition."""
    builder = type(triton.runtime.interpreter.interpreter_builder)
    cells, add = [], builder.create_atomic_rmw

    def logged(self, operation, pointers, value, mask, *rest):
        cells.extend(pointers.data[mask.data].tolist())
        return add(self, operation, pointers, value, mask, *rest)

    monkeypatch.setattr(builder, "create_atomic_rmw", logged)
    torch.use_deterministic_algorithms(True)
    yield cells
    torch.use_deterministic_algorithms(False)


def test_a_repeatable_mask_gradient_shares_no_cell(repeatable_cells):
    check(BACKEND, *qkv(20, 30, batch=2), mask=randn(30), wrt=(*QKV, "mask"))
    assert len(repeatable_cells) == len(set(repeatable_cells)) == 2 * 2 * 20 * 30


@pytest.mark.parametrize("shape", [(70, 1), (1, 90), (1, 1), (70, 90), (2, 1, 90)], ids=str)
@pytest.mark.parametrize(("window", "align"), [((0, 0), "top_left"), ((5, 2), "bottom_right")])
def test_a_repeatable_mask_gradient_is_as_narrow_as_the_window(
    repeatable_cells, shape, window, align
):
    options = {"window": window, "align": align, "return_lse": True}
    check(BACKEND, *qkv(70, 90), mask=randn(*shape), wrt=("mask",), **options)
    assert len(repeatable_cells) == len(set(repeatable_cells))
    assert max(repeatable_cells) - min(repeatable_cells) < 2 * 90 * (sum(window) + 1) * F32.itemsize


def test_tiles_that_do_not_fit_give_way_to_the_smallest(launches, monkeypatch):
    run = JITFunction.run

    def cramped(kernel, *arguments, **options):
        if options.get("KEYS", 0) > SMALLEST.keys:
            raise triton.OutOfResources(2, 1, "shared memory")
        return run(kernel, *arguments, **options)

    with monkeypatch.context() as patches:
        patches.setattr(JITFunction, "run", cramped)
        check(BACKEND, *qkv(40, 50, dtype=F16), causal=True)
        check(BACKEND, *qkv(5, 600, dtype=F16, heads=8, kv_heads=1), causal=True, wrt=())


@pytest.mark.parametrize("gpu", [A10, H100, MI300X], ids=lambda gpu: gpu.architecture)
@pytest.mark.parametrize(
    ("dtype", "dim"),
    [
        (F16, 128),
        *(pytest.param(t, d, marks=pytest.mark.slow) for t in (BF16, F32) for d in (64, 256)),
    ],
)
def test_each_architecture_s_tiles(gpu, dtype, dim):
    with interpreted(gpu), sdpa.backend("triton"):
        check(BACKEND, *qkv(140, 200, dim, dtype, heads=1), window=(130, 0), dropout_p=0.1)
        check(BACKEND, *qkv(9, 520, dim, dtype, heads=4, kv_heads=1), causal=True, wrt=())


@triton.jit
def _read_past_the_end(pointer):
    tl.load(pointer + tl.arange(0, 16))


def test_the_interpreter_catches_a_stray_read():
    with interpreted(), pytest.raises(Exception, match="reached outside its tensors"):
        _read_past_the_end[(1,)](torch.zeros(16)[:15])


def test_wide_heads_are_served_only_without_derivatives():
    def why_not(query, key, value, **options):
        return TRITON.why_not(Problem(query, key, value, SCALE, **options))

    query, key, value = qkv(2, 20, 576, F16, value_dim=512)
    with interpreted():
        assert why_not(query, key, value) is None
        assert "without derivatives" in why_not(leaf(query), key, value)
        assert "without derivatives" in why_not(query, key, value, for_backward=True)
        assert "in 16 bits" in why_not(query.float(), key.float(), value.float())
        assert "only decode tiles" in why_not(key, key, value)
        out, _, _ = FORWARD(leaf(query), key, value, SCALE)
        with pytest.raises(RuntimeError, match=r"without derivatives .* got 576 and 512"):
            out.sum().backward()
