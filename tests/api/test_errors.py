"""Bad input gets the same clear error whichever backend is asked."""

import math
from functools import partial

import pytest
import torch
from torch import ones

import sdpa

GOOD = {"query": ones(2, 4, 5, 8), "key": ones(2, 2, 6, 8), "value": ones(2, 2, 6, 8)}

BAD = [
    ({"key": None}, "must be tensors, got Tensor, NoneType and Tensor"),
    ({"key": ones(2, 2, 6, 8).half()}, "share a dtype.*float16"),
    ({name: tensor.long() for name, tensor in GOOD.items()}, "share a dtype among.*int64"),
    ({"value": ones(2, 2, 6, 8, device="meta")}, "one device, got cpu, cpu and meta"),
    ({"query": ones(8)}, r"at least 2 dimensions, got query \(8,\)"),
    ({"key": ones(2, 2, 6, 7)}, "query and key must have the same last dimension"),
    ({"value": ones(2, 2, 7, 8)}, "key and value must have the same length"),
    ({"value": ones(2, 3, 6, 8)}, "head counts of key and value must divide"),
    ({"key": ones(2, 0, 6, 8)}, "head counts of key and value must divide"),
    ({"key": ones(3, 2, 6, 8)}, "batch dimensions.*must broadcast"),
    ({"mask": [[True]]}, "mask must be a tensor or None, got list"),
    ({"mask": ones(5, 6).long()}, "mask must be bool, float32.*got torch.int64"),
    ({"mask": ones(5, 7)}, r"mask must broadcast.*\(2, 4, 5, 6\), got \(5, 7\)"),
    ({"mask": ones(2, 2, 4, 5, 6)}, "mask must broadcast"),
    ({"mask": ones(5, 6, device="meta")}, "mask must be on the query's cpu, got meta"),
    ({"window": 3}, r"window must be \(left, right\).*got 3"),
    ({"window": (-1, 0)}, r"window must be.*got \(-1, 0\)"),
    ({"window": (1.5, 0)}, "window must be"),
    ({"align": "left"}, "align must be.*got 'left'"),
    ({"scale": "1"}, "scale must be a number or None, got str"),
    ({"softcap": -1.0}, "softcap must be.*got -1.0"),
    ({"softcap": math.inf}, "softcap must be a finite"),
    ({"dropout_p": 1.5}, "dropout_p must be a number from 0 to 1, got 1.5"),
    ({"dropout_p": math.nan}, "dropout_p must be"),
    ({"dropout_p": None}, "dropout_p must be"),
    ({"sinks": ones(2)}, r"sinks must have shape \(4,\), got \(2,\)"),
    ({"sinks": ones(4).int()}, "sinks must have a floating dtype"),
    ({"alibi_slopes": ones(3, 4)}, r"alibi_slopes must have shape \(4,\) or \(2, 4\)"),
]


@pytest.mark.parametrize("backend", ["cpu", "torch", "reference"])
@pytest.mark.parametrize("change, message", BAD, ids=[message[:40] for _, message in BAD])
def test_bad_argument(backend, change, message):
    with sdpa.backend(backend), pytest.raises(RuntimeError, match=message):
        sdpa.attention(**GOOD | change)


def test_pytorchs_signature_groups_heads_only_on_request():
    with pytest.raises(RuntimeError, match=r"enable_gqa=True.*got 4, 2 and 2"):
        sdpa.scaled_dot_product_attention(**GOOD)
    out = sdpa.scaled_dot_product_attention(**GOOD, enable_gqa=True)
    torch.testing.assert_close(out, GOOD["query"])


def test_pytorchs_signature_takes_a_constant_tensor_as_scale():
    query = torch.randn(2, 5, 8)
    attend = partial(sdpa.scaled_dot_product_attention, query, query, query)
    assert torch.equal(attend(scale=torch.tensor(0.5)), attend(scale=0.5))
    with pytest.raises(RuntimeError, match="scale must be a number or None, got Tensor"):
        attend(scale=torch.tensor(0.5, requires_grad=True))
