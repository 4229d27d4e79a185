"""Random shapes, strides, masks, dtypes and options against the oracle."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.compare import randn
from tests.support.conformance.checks import QKV, check, check_drop_in
from tests.support.conformance.problems import problems


def check_random(backend, checker, **limits):
    @settings(max_examples=math.ceil(backend.share * settings.default.max_examples))
    @given(problems(backend, **limits))
    def check_one(problem):
        checker(backend, **problem.arguments())

    check_one()


def test_pytorch_signature(backend):
    check_random(backend, check_drop_in, drop_in=True)


def test_attention(backend):
    check_random(backend, check)


def test_decode(backend):
    check_random(
        backend, check, rows=st.integers(1, 8), keys=st.integers(1, 6 * backend.max_length)
    )


@pytest.mark.parametrize("rows", [2, 35])
@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("part", range(32))
def test_every_combination_of_options(backend, rows, with_mask, part):
    inputs = backend.qkv(rows, 70, 8, kv_heads=1)
    mask = {"mask": randn(rows, 70)} if with_mask else {}
    options = {
        "causal": True,
        "window": (30, 4),
        "softcap": 2.0,
        "alibi_slopes": torch.tensor([0.2, 0.02]),
        "sinks": randn(2),
        "dropout_p": 0.25,
        "return_lse": True,
    }
    for switches in list(itertools.product((False, True), repeat=len(options)))[part::32]:
        chosen = dict(itertools.compress(options.items(), switches)) | mask
        wrt = [*QKV, *(name for name in ("mask", "sinks") if name in chosen)]
        check(backend, *inputs, wrt=wrt, **chosen)
