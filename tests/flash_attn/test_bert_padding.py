"""Between padded batches and packed tokens."""

import sys
from types import SimpleNamespace

import pytest
import torch

from sdpa.flash_attn import bert_padding
from sdpa.flash_attn.bert_padding import (
    index_first_axis_residual,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from tests.support.compare import leaf, randn
from tests.support.sequence_oracle import assert_same_bits, int32

MASK = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("inner", [(), (3, 2, 5)])
def test_unpadding_and_padding_zero_the_padding(dtype, inner):
    x = leaf(randn(4, 3, *inner).transpose(0, 1))
    tokens, indices, cu_seqlens, longest, used = unpad_input(x, MASK.to(dtype))
    assert_same_bits(tokens, x[MASK.bool()])
    assert_same_bits(indices, torch.tensor([1, 3, 8, 9, 10]))
    assert_same_bits((cu_seqlens, used), (int32([0, 2, 2, 5]), int32([2, 0, 3])))
    assert type(longest) is int and longest == 3

    out, want = pad_input(tokens, indices, 3, 4), x * MASK.view(3, 4, *[1] * len(inner))
    assert_same_bits(out, want)
    grad = randn(*x.shape)
    assert_same_bits(*[torch.autograd.grad(each, x, grad) for each in (out, want)])


def test_unused_tokens_are_packed_but_not_counted():
    unused = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    _, indices, cu_seqlens, longest, used = unpad_input(randn(3, 4, 2), MASK, unused)
    assert indices.tolist() == [0, 1, 3, 5, 8, 9, 10, 11]
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 3, 4, 8], 4, [2, 0, 3])


def test_concatenated_sequences():
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    x = randn(3, 4, 2)
    tokens, indices, cu_seqlens, longest = unpad_input_for_concatenated_sequences(x, lengths)
    assert_same_bits(tokens, torch.cat([x[0, :3], x[2]]))
    assert_same_bits(cu_seqlens, int32([0, 1, 3, 7]))
    assert (indices.tolist(), longest) == ([0, 1, 2, 8, 9, 10, 11], 4)


def test_a_batch_of_nothing_but_padding():
    tokens, indices, cu_seqlens, longest, _ = unpad_input(randn(3, 4, 2), MASK * 0)
    assert (cu_seqlens.tolist(), longest) == ([0] * 4, 0)
    assert_same_bits(pad_input(tokens, indices, 3, 4), torch.zeros(3, 4, 2))


def test_the_residual_adds_its_gradient():
    x = leaf(randn(3, 2))
    rows, residual = index_first_axis_residual(x, torch.tensor([2, 2, 0]))
    (rows.sum() + residual.sum()).backward()
    assert x.grad[:, 0].tolist() == [2, 1, 3]


def test_shapes_that_disagree_are_named():
    with pytest.raises(RuntimeError, match=r"attention_mask must .* \(4, 3\), got \(3, 4\)"):
        unpad_input(randn(4, 3, 2), MASK)
    with pytest.raises(RuntimeError, match=r"indices must .* \(1\), got \(2,\)"):
        pad_input(randn(1, 2), torch.tensor([0, 1]), 3, 4)


def test_einops_is_passed_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", SimpleNamespace(rearrange=len))
    assert bert_padding.rearrange is len
    assert not hasattr(bert_padding, "reduce")
