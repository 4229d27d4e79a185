"""Operators called directly refuse bad input by name, before a kernel can read out of bounds."""

import math
import subprocess
import sys

import pytest
import torch

from sdpa import _C
from tests.compare import F16, F64
from tests.cpu.calls import SCALE, forward, named
from tests.inputs import qkv

zeros = torch.zeros


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def valid_arguments():
    return named(qkv(5, 7, 8, batch=2, heads=4, kv_heads=2), scale=SCALE)


def valid_saved_arguments():
    got = forward(*qkv(5, 7, 8, batch=2, heads=4, kv_heads=2))
    saved = {"out": got.out, "row_max": got.row_max, "row_sum": got.row_sum}
    return saved | {"grad_out": got.out, "grad_lse": None, "needs_mask_grad": False}


PACKED = {"query": zeros(1, 4, 5, 8), "key": zeros(1, 2, 7, 8), "value": zeros(1, 2, 7, 8)}
PACKED |= {"cu_seqlens_q": int32(0, 2, 5), "cu_seqlens_k": int32(0, 3, 7)}

# The argument that the message must name, its bad values, and what else the call needs.
FAULTS = [
    ("query", [zeros(4, 5, 8), zeros(1, 2, 4, 5, 8), zeros(2, 4, 5, 8, dtype=torch.int32)], {}),
    ("key", [zeros(2, 7, 8), zeros(1, 2, 7, 8), zeros(2, 3, 7, 8), zeros(2, 0, 7, 8)], {}),
    ("key", [zeros(2, 2, 7, 7), zeros(2, 8, 7, 8), zeros(2, 2, 7, 8, dtype=F16)], {}),
    ("value", [zeros(2, 2, 6, 8), zeros(3, 2, 7, 8), zeros(2, 3, 7, 8), zeros(2, 0, 7, 8)], {}),
    ("value", [zeros(7, 8), zeros(2, 2, 7, 8, dtype=F64)], {}),
    ("mask", [zeros(5, 7), zeros(3, 1, 5, 7), zeros(1, 2, 5, 7), zeros(1, 1, 4, 7)], {}),
    ("mask", [zeros(1, 1, 5, 6), zeros(1, 1, 5, 0), zeros(1, 1, 5, 7, dtype=F16)], {}),
    ("mask", [zeros(1, 1, 5, 7, dtype=torch.uint8)], {}),
    ("mask", [zeros(1, 1, 5, 7)], {"key_ends": int32(7, 7)}),
    ("window_left", [-2], {}),
    ("window_right", [-2], {}),
    ("softcap", [-1.0, math.nan], {}),
    ("alibi_slopes", [zeros(4), zeros(1, 3), zeros(3, 4), zeros(1, 4, dtype=F16)], {}),
    ("sinks", [zeros(3), zeros(1, 4), zeros(4, dtype=F16)], {}),
    ("dropout_p", [-0.1, 1.1, math.nan], {"seed": torch.tensor(1)}),
    ("seed", [None, zeros(0, dtype=torch.int64), int32(1), zeros(1)], {"dropout_p": 0.5}),
    ("num_splits", [-1], {}),
    ("key_ends", [int32(7), int32(7, 8), int32(-1, 7), torch.tensor([7, 7])], {}),
    ("key_starts", [int32(0), int32(-1, 0), int32(0, 8)], {}),
    ("key_starts", [int32(0, 5)], {"key_ends": int32(7, 4)}),
    ("cu_seqlens_q", [int32(), int32(0, 2, 6), int32(0, 4, 3), int32(-1, 2, 5)], PACKED),
    ("cu_seqlens_k", [int32(0, 7), int32(0, 3, 8), int32(0, 5, 3), torch.arange(3)], PACKED),
    ("cache_index", [int32(0), int32(0, 2), int32(-1, 0)], {}),
    ("block_table", [int32(0, 1), int32([0], [2]), int32([-1], [0]), int32([0])], {}),
]
SAVED_FAULTS = [
    ("grad_out", [zeros(2, 4, 4, 8), zeros(2, 4, 5), zeros(2, 4, 5, 8, dtype=F16)], {}),
    ("out", [zeros(2, 4, 5, 7), zeros(1, 4, 5, 8), zeros(2, 4, 5, 8, dtype=F16)], {}),
    ("grad_lse", [zeros(2, 4, 4), zeros(2, 4, 5, dtype=F16)], {}),
    ("row_max", [zeros(2, 4, 4), zeros(40), zeros(2, 4, 5, dtype=F16)], {}),
    ("row_sum", [zeros(2, 3, 5), zeros(2, 4, 5, dtype=F64)], {}),
    ("mask", [None, zeros(1, 1, 5, 7, dtype=torch.bool)], {"needs_mask_grad": True}),
    ("cache_index", [int32(0, 1)], {}),
    ("block_table", [int32([0], [1])], {}),
]


def each(faults):
    return [
        pytest.param(name, others | {name: value}, id=name)
        for name, values, others in faults
        for value in values
    ]


def test_the_calls_that_the_faults_spoil_are_valid():
    out, *_ = torch.ops.sdpa.attention_forward(**valid_arguments() | PACKED)
    grad_query, *_ = torch.ops.sdpa.attention_backward(
        **valid_arguments() | valid_saved_arguments()
    )
    assert (out.shape, grad_query.shape) == ((1, 4, 5, 8), (2, 4, 5, 8))


@pytest.mark.parametrize(("name", "fault"), each(FAULTS))
def test_forward(name, fault):
    with pytest.raises(RuntimeError, match=name):
        torch.ops.sdpa.attention_forward(**valid_arguments() | fault)


@pytest.mark.parametrize(("name", "fault"), each(FAULTS + SAVED_FAULTS))
def test_backward(name, fault):
    with pytest.raises(RuntimeError, match=name):
        torch.ops.sdpa.attention_backward(**valid_arguments() | valid_saved_arguments() | fault)


# FSDP leaves a sharded parameter like this. In its own process, since the fault is a crash.
FREED_STORAGE = """
import pytest, torch, sdpa
for size in (0, 16):
    query, key = torch.ones(1, 1, 4, 8), torch.ones(1, 1, 4, 8)
    key.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="key"):
        torch.ops.sdpa.attention_forward(query, key, query, 1.0)
"""


def test_tensor_that_outgrows_its_storage(request):
    command = [sys.executable, "-c", FREED_STORAGE]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == 0


def test_unknown_instruction_set():
    before = _C.cpu_isa()
    with pytest.raises(RuntimeError, match="mmx"):
        _C.select_cpu_isa("mmx")
    assert _C.cpu_isa() == before
