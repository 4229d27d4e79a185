"""The suite's own machinery, where no backend of a machine without a GPU exercises it."""

import pytest

from tests.support.compare import F16, F32
from tests.support.conformance.backend import Backend
from tests.support.inputs import LAYOUTS, qkv


@pytest.mark.parametrize("layout", LAYOUTS)
def test_placing_keeps_the_layout(layout):
    tensor = LAYOUTS[layout](qkv(5, 5, batch=2)[0])
    placed = Backend("elsewhere", "reference", "meta").place(tensor)
    assert placed.is_meta and placed.shape == tensor.shape
    assert (placed.stride(), placed.storage_offset()) == (tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize(
    ("fields", "outcome", "message"),
    [
        ({"dtypes": (F16,)}, pytest.skip.Exception, "not tested in torch.float32"),
        ({"max_scores": 10}, pytest.skip.Exception, "size budget"),
        ({}, pytest.skip.Exception, "cannot express softcap"),
        ({"complete": True}, AssertionError, "must serve every problem"),
        ({"excuse": "head dims"}, RuntimeError, "cannot express softcap"),
    ],
)
def test_a_declined_problem_is_skipped_only_where_allowed(fields, outcome, message):
    limited = Backend("limited", "torch", **fields)
    with limited.forced(), pytest.raises(outcome, match=message):
        limited.require(*qkv(5, 5, dtype=F32), softcap=1.0)
