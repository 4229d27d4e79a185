"""Hidden tiles are never computed.

A kernel that computed one and gave it zero weight would still multiply that weight by the NaN that
these tests plant there. So a clean result proves the skip without a clock.
"""

import math

import pytest
import torch

from tests.support.compare import assert_close
from tests.support.inputs import HIDINGS, as_mask, qkv
from tests.support.operators import assert_matches, formula, forward_and_backward, named

pytestmark = pytest.mark.usefixtures("isa")

KEYS = 1024
SEEN = slice(384, 640)
FAR = (torch.arange(KEYS) < 256) | (torch.arange(KEYS) >= 768)


def poisoned(tensors, names, positions):
    return tensors | {n: tensors[n].masked_fill(positions[:, None], math.nan) for n in names}


@pytest.mark.parametrize("rows", [2, 128])
def test_keys_outside_the_window(rows):
    tensors = named(qkv(rows, KEYS))
    got = forward_and_backward(
        **poisoned(tensors, ("key", "value"), FAR), window_left=100, window_right=0, diagonal=500
    )
    assert_matches(got, formula(window=(100, 0), diagonal=500), **tensors)


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize("mask_rows", [1, 128])
def test_keys_that_a_mask_hides(hiding, mask_rows):
    tensors = named(qkv(128, KEYS))
    visible = torch.zeros(1, 1, mask_rows, KEYS, dtype=torch.bool)
    visible[..., SEEN] = True
    # Under a finite mask a NaN key is a NaN score, which no kernel may skip.
    names = ("value",) if hiding == "finfo.min" else ("key", "value")
    got = forward_and_backward(**poisoned(tensors, names, FAR), mask=as_mask(visible, hiding))
    assert_matches(got, formula(mask=visible), **tensors)


@pytest.mark.parametrize("how", ["argument", "bool", "-inf"])
def test_tiles_above_the_diagonal(how):
    tensors = named(qkv(512, 512, heads=1))
    visible = torch.ones(1, 1, 512, 512, dtype=torch.bool).tril()
    causal = {"window_right": 0} if how == "argument" else {"mask": as_mask(visible, how)}
    clean = forward_and_backward(**tensors, **causal)
    assert_matches(clean, formula(causal=True), **tensors)
    position = torch.arange(512)

    late_keys = forward_and_backward(
        **poisoned(tensors, ["key", "value"], position >= 384), **causal
    )
    assert_close(late_keys.out[:, :, :256], clean.out[:, :, :256])
    assert_close(late_keys.grad_query[:, :, :256], clean.grad_query[:, :, :256])

    early_rows = forward_and_backward(**poisoned(tensors, ["query"], position < 128), **causal)
    assert_close(early_rows.grad_key[:, :, 256:], clean.grad_key[:, :, 256:])
    assert_close(early_rows.grad_value[:, :, 256:], clean.grad_value[:, :, 256:])
