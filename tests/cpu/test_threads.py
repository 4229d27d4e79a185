"""Results are right at any thread count, and bitwise repeatable at each."""

import pytest
import torch

from tests.support import machine, oracle
from tests.support.compare import BF16, randn
from tests.support.inputs import qkv
from tests.support.operators import (
    assert_identical,
    assert_matches,
    formula,
    forward_and_backward,
    named,
)

CAUSAL = {"window_right": 0}, {"causal": True}


def shared_mask(*shape):
    tensors = named(qkv(270, 390, batch=2), mask=randn(*shape), sinks=randn(2))
    return tensors, {"needs_mask_grad": True}, {}


def own_value_heads():
    query, key, value = qkv(270, 270, heads=6)
    return named((query, key[:, :2], value[:, :3])), {"window_left": 99}, {"window": (99, None)}


def dropout():
    keep = oracle.dropout_keep(5, (1, 1, 260, 260), 0.2)
    arguments = {"dropout_p": 0.2, "seed": torch.tensor(5)}
    return named(qkv(260, 260, heads=1)), arguments, {"dropout_p": 0.2, "keep": keep}


# Each gives the tensors, the operator's other arguments, and the same in the oracle's terms.
WORKLOADS = {
    "one_head": lambda: (named(qkv(330, 450, heads=1)), {}, {}),
    "one_causal_head": lambda: (named(qkv(600, 600, heads=1)), *CAUSAL),
    "one_key_tile": lambda: (named(qkv(2000, 20, heads=1)), {}, {}),
    "one_query_tile": lambda: (named(qkv(20, 2000, heads=1)), {}, {}),
    "grouped_bfloat16": lambda: (named(qkv(300, 300, 16, BF16, heads=6, kv_heads=1)), *CAUSAL),
    "many_small_heads": lambda: (named(qkv(11, 13, batch=7, heads=19)), {}, {}),
    "decode": lambda: (named(qkv(1, 9000, heads=4, kv_heads=1), sinks=randn(4)), {}, {}),
    "mask_shared_by_all": lambda: shared_mask(1, 1, 270, 390),
    "mask_shared_by_batch": lambda: shared_mask(1, 2, 270, 390),
    "mask_shared_by_rows": lambda: shared_mask(2, 1, 1, 390),
    "mask_shared_by_keys": lambda: shared_mask(1, 2, 270, 1),
    "mask_of_one_element": lambda: shared_mask(1, 1, 1, 1),
    "own_value_heads": own_value_heads,
    "dropout": dropout,
}


@pytest.mark.parametrize("count", [1, 2, 3, 7, 16, 64])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_right_and_repeatable(workload, count):
    tensors, arguments, options = WORKLOADS[workload]()
    with machine.threads(count):
        first, *repeats = (forward_and_backward(**tensors, **arguments) for _ in range(3))
    assert_matches(first, formula(**options), **tensors)
    for repeat in repeats:
        assert_identical(repeat, first)


def test_an_earlier_call_leaves_nothing_behind(isa):
    inputs = qkv(45, 77, 19)
    before = forward_and_backward(*inputs)
    for rows in (2, 200):
        forward_and_backward(*(t * torch.nan for t in qkv(rows, 300, 64)))
    assert_identical(forward_and_backward(*inputs), before)
