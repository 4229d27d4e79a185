"""The reference backend serves the problems that only other entry points build, as kernels do."""

import math
from copy import copy

import pytest
import torch

import sdpa
from sdpa._core.dropout import kept_weights
from sdpa._core.problem import Problem
from sdpa._dispatch.plan import attend
from tests.support import oracle
from tests.support.compare import F32, assert_close, assert_lse_close, randn
from tests.support.spying import qkv

OFFSETS = {"batch_offset": 3, "head_offset": 2**32 - 1, "row_offset": 70, "key_offset": 13}


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def packed():
    starts = {"cu_seqlens_q": int32(1, 3, 3, 6), "cu_seqlens_k": int32(0, 0, 2, 8)}
    return Problem(*qkv(lead=(1, 2)), **starts, alibi_slopes=torch.rand(3, 2))


def indexed():
    query, key, value = qkv(lead=(3, 2))
    key[2, :, :2] = value[0, :, 4:] = math.nan
    lengths = {"key_starts": int32(2, 0), "key_ends": int32(9, 4)}
    return Problem(query[:2], key, value, cache_index=int32(2, 0), **lengths)


def paged():
    key, value = randn(2, 4, 1, 3, 8)
    key[1] = value[0, :, 2:] = math.nan
    table = int32((3, 0, -1), (2, 99, 99))
    return Problem(randn(2, 2, 3, 8), key, value, block_table=table, key_ends=int32(5, 3))


def run(backend, problem):
    with sdpa.backend(backend):
        return attend(copy(problem))


@pytest.mark.parametrize("seed", [0, -7, 2**62 + 12345])
def test_dropout_pattern(seed):
    problem = Problem(*qkv(7, 23), dropout_p=0.4, seed=torch.tensor([seed]), **OFFSETS)
    want = oracle.dropout_keep(seed, (2, 3, 7, 23), 0.4, OFFSETS.values())
    assert torch.equal(kept_weights(problem), want)


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("make", [packed, indexed, paged])
def test_sequences_agree_with_the_kernel(make, with_sinks):
    problem = make()
    options = {"window_right": 0, "bottom_right": True, "diagonal": 1, "return_lse": True}
    options |= OFFSETS | {"dropout_p": 0.3, "seed": torch.tensor([11])}
    for name, value in options.items():
        setattr(problem, name, value)
    problem.sinks = randn(2) if with_sinks else None
    (out, lse), (want_out, want_lse) = run("reference", problem), run("cpu", problem)
    assert out.isfinite().all()
    assert_close(out, want_out, F32)
    assert_lse_close(lse, want_lse, F32)


@pytest.mark.parametrize(
    "make, name, bad",
    [
        (packed, "cu_seqlens_q", int32(0, 4, 3, 6)),
        (packed, "cu_seqlens_k", int32(0, 2, 4, 10)),
        (packed, "cu_seqlens_k", int32(0, 2, 4)),
        (packed, "cu_seqlens_k", int32(0, 2, 4, 6).long()),
        (indexed, "key_ends", int32(10, 4)),
        (indexed, "cache_index", int32(-1, 0)),
        (paged, "block_table", int32((3, 4, 0), (2, 0, 0))),
    ],
)
def test_bad_sequence_tensors(make, name, bad):
    problem = make()
    setattr(problem, name, bad)
    with pytest.raises(RuntimeError, match=name):
        run("reference", problem)
