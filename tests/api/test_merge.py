"""`sdpa.merge`."""

import math

import pytest
import torch

import sdpa
from tests.support import oracle
from tests.support.compare import BF16, F32, F64, assert_close, assert_lse_close, leaf, randn
from tests.support.spying import assert_same_function, qkv


def in_parts(query, key, value, mask=None, sinks=None):
    results = [
        sdpa.attention(
            query,
            key[..., start:end, :],
            value[..., start:end, :],
            mask=None if mask is None else mask[:, start:end],
            sinks=sinks if start == 0 else None,
            return_lse=True,
        )
        for start, end in ((0, 4), (4, 4), (4, 5), (5, 9))
    ]
    return sdpa.merge([out for out, _ in results], [lse for _, lse in results])


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
def test_parts_merge_to_the_whole(on_cpu, dtype):
    inputs, sinks = qkv(dtype=dtype), randn(3)
    out, lse = in_parts(*inputs, sinks=sinks)
    want_out, want_lse = oracle.attention(*inputs, sinks=sinks, return_lse=True)
    assert out.dtype == dtype
    assert_close(out, want_out)
    assert_lse_close(lse, want_lse, dtype)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_with_rows_that_some_or_all_parts_hide(on_cpu, compiled):
    mask = torch.ones(7, 9, dtype=torch.bool).tril(-1)

    def joined(out, lse):
        return out + lse.clamp(min=-50)[..., None]

    merged = torch.compile(in_parts, backend="aot_eager", fullgraph=True) if compiled else in_parts
    assert_same_function(
        lambda *inputs: joined(*merged(*inputs, mask)),
        lambda *inputs: joined(*oracle.attention(*inputs, mask=mask, return_lse=True)),
        qkv(),
    )


def test_empty_parts_count_for_nothing_whatever_they_hold():
    outs = leaf(torch.tensor([[[2.0], [math.nan]], [[math.nan], [math.inf]]]))
    lses = leaf(torch.tensor([[1e30, -math.inf], [-math.inf, -math.inf]]))
    out, lse = sdpa.merge(outs.unbind(), lses.unbind())
    assert out.tolist() == [[2.0], [0.0]]
    assert torch.equal(lse, lses[0])
    torch.autograd.backward([out, lse], [torch.ones_like(out), torch.ones_like(lse)])
    assert outs.grad.flatten().tolist() == lses.grad.flatten().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "outs, lses, message",
    [
        ([], [], "at least 1, got 0 and 0"),
        ([torch.ones(2, 3)], [], "same length"),
        ([torch.ones(2, 3)], [None], "must be float tensors"),
        ([torch.ones(2, 3)], [torch.ones(3)], r"lses\[0\] must have shapes \(2, 3\) and \(2,\)"),
        ([torch.ones(2, 3), torch.ones(2, 1)], [torch.ones(2)] * 2, r"outs\[1\]"),
    ],
)
def test_bad_parts(outs, lses, message):
    with pytest.raises(RuntimeError, match=message):
        sdpa.merge(outs, lses)
