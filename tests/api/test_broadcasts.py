"""A broadcast is never copied out in full, at any rank."""

import math
from functools import partial

import pytest
import torch

import sdpa
from sdpa._core import folding
from tests.support import oracle
from tests.support.compare import BF16, F64, assert_close, assert_lse_close, leaf, randn
from tests.support.spying import FORWARD, assert_same_function, operator_calls, peak_tensor_bytes

pytestmark = pytest.mark.usefixtures("on_cpu")
MIB = 1 << 20

# The batch shapes of the query, of the keys and values, and of the mask.
BATCHES = [
    ((2, 5), (2, 1), (1, 1)),
    ((2, 5), (1, 5), (2, 1)),
    ((3, 1), (1, 2), (3, 2)),
    ((2, 3, 2), (2, 1, 2), (1, 3, 1)),
    ((5,), (1,), (5,)),
]


@pytest.fixture
def always_splitting(monkeypatch):
    monkeypatch.setattr(folding, "_LARGEST_COPY", 0)
    monkeypatch.setattr(folding, "_LARGEST_GRADIENT", 0)


def inputs_for(batches):
    of_query, of_keys, of_mask = batches
    shapes = (*of_query, 4, 5, 8), (*of_keys, 2, 6, 8), (*of_keys, 2, 6, 3), (*of_mask, 1, 5, 6)
    return [randn(*shape) for shape in shapes]


@pytest.mark.parametrize("batches", BATCHES, ids=str)
def test_a_split_call_has_the_right_values(always_splitting, batches):
    options = {"causal": True, "sinks": randn(4), "return_lse": True}

    def joined(attend, query, key, value, mask):
        out, lse = attend(query, key, value, mask=mask, **options)
        return out * lse[..., None]

    with operator_calls() as calls:
        assert_same_function(
            partial(joined, sdpa.attention), partial(joined, oracle.attention), inputs_for(batches)
        )
    assert [name for name, _ in calls].count("sdpa::attention_backward") > 1


@pytest.mark.parametrize("batches", BATCHES, ids=str)
def test_splitting_changes_neither_dropout_nor_slopes_nor_layout(request, batches):
    query, key, value, mask = map(leaf, inputs_for(batches))
    query = query.transpose(-2, -3).contiguous().transpose(-2, -3)
    slopes = torch.rand(math.prod(torch.broadcast_shapes(*batches)), 4)

    def attend():
        torch.manual_seed(0)
        options = {"dropout_p": 0.5, "alibi_slopes": slopes, "return_lse": True}
        return *sdpa.attention(query, key, value, mask=mask, **options), torch.rand(1)

    whole = attend()
    request.getfixturevalue("always_splitting")
    split = attend()
    assert_close(split[0], whole[0])
    assert_lse_close(split[1], whole[1])
    assert split[2] == whole[2], "one seed is drawn"
    assert split[0].dim() != 4 or split[0].stride() == whole[0].stride()


def test_a_split_call_compiles(always_splitting):
    torch.compiler.reset()
    compiled = torch.compile(sdpa.attention, backend="aot_eager", fullgraph=True, dynamic=False)
    inputs = inputs_for(BATCHES[0])[:3]
    assert_same_function(compiled, oracle.attention, inputs)
    with operator_calls() as calls:
        compiled(*map(leaf, inputs))
    assert [name for name, _ in calls].count(FORWARD) > 1


def test_shared_16_bit_keys_keep_an_accurate_gradient(always_splitting):
    inputs = [randn(batch, 1, 16, 16, dtype=BF16) for batch in (128, 1, 1)]

    def gradient(attend, dtype):
        query, key, value = (leaf(tensor, dtype) for tensor in inputs)
        return torch.autograd.grad(attend(query, key, value), value, query.detach())[0]

    want = gradient(oracle.attention, F64)
    assert (gradient(sdpa.attention, BF16) - want).norm() < 3.5 * (want.to(BF16) - want).norm()


def beams(batch, shared):
    return randn(*batch, 4, 1, 64), *[randn(*shared, 4, 1024, 64)] * 2


def windowed(mask, batch=(2, 4)):
    x = randn(*batch, 1, 2048, 4)
    return partial(sdpa.attention, x, x, x, mask=mask, window=(8, 0))


def under_autocast(work):
    return torch.autocast("cpu", BF16)(work)


def trained(*inputs):
    inputs = [leaf(tensor) for tensor in inputs]
    return lambda: sdpa.attention(*inputs).sum().backward()


def expanded_beams(batch, shared):
    query, key, _ = beams(batch, shared)
    return query, *[key.expand(*batch, -1, -1, -1)] * 2


# Each would take 32 MiB or more if its broadcast were copied.
CALLS = {
    "keys shared along the last batch dim": lambda: partial(
        sdpa.attention, *beams((2, 32), (2, 1))
    ),
    "keys shared along the first": lambda: partial(sdpa.attention, *beams((32, 2), (1, 2))),
    "six dimensions": lambda: partial(sdpa.attention, *beams((2, 16, 2), (2, 1, 2))),
    "expanded keys": lambda: partial(sdpa.attention, *expanded_beams((2, 32), (2, 1))),
    "with dropout": lambda: partial(sdpa.attention, *beams((2, 32), (2, 1)), dropout_p=0.1),
    "PyTorch's signature": lambda: partial(
        sdpa.scaled_dot_product_attention, *beams((2, 32), (2, 1))
    ),
    "autocast": lambda: under_autocast(partial(sdpa.attention, *expanded_beams((64,), (1,)))),
    "vmap": lambda: partial(torch.vmap(sdpa.attention, (0, None, None)), *beams((32, 2), (2,))),
    "gradient of shared keys": lambda: trained(*beams((128,), (1,))),
    "an expanded mask": lambda: windowed(
        torch.ones(2, 1, 1, 1, 2048).bool().expand(2, 1, 1, 2048, 2048)
    ),
    "a mask shared along one batch dim": lambda: windowed(torch.ones(2, 1, 1, 2048, 2048).bool()),
    "an expanded mask under autocast": lambda: under_autocast(
        windowed(torch.zeros(2048).half().expand(2, 1, 2048, 2048), (2,))
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_memory(name):
    assert peak_tensor_bytes(CALLS[name]()) < 24 * MIB
