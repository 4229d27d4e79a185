"""A valid call of the operators, and the ways to spoil it that every one of them must refuse."""

import math

import torch

from tests.support.compare import F16, F64
from tests.support.inputs import qkv
from tests.support.operators import SCALE, forward, named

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
