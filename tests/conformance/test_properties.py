"""Random shapes, strides, masks, dtypes and options against the oracle."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compare import randn
from tests.conformance.checks import QKV, check, check_drop_in
from tests.conformance.problems import problems
from tests.inputs import qkv


@given(st.data())
def test_pytorch_signature(backend, data):
    check_drop_in(backend, **data.draw(problems(backend, drop_in=True)).arguments())


@given(st.data())
def test_attention(backend, data):
    check(backend, **data.draw(problems(backend)).arguments())


@given(st.data())
def test_decode(backend, data):
    rows, keys = st.integers(1, 8), st.integers(1, 6 * backend.max_length)
    check(backend, **data.draw(problems(backend, rows=rows, keys=keys)).arguments())


@pytest.mark.parametrize("rows", [2, 35])
@pytest.mark.parametrize("with_mask", [False, True])
def test_every_combination_of_options(backend, rows, with_mask):
    inputs = qkv(rows, 70, 8, backend.dtypes[0], kv_heads=1)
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
    for switches in itertools.product((False, True), repeat=len(options)):
        chosen = dict(itertools.compress(options.items(), switches)) | mask
        wrt = [*QKV, *(name for name in ("mask", "sinks") if name in chosen)]
        check(backend, *inputs, wrt=wrt, **chosen)
