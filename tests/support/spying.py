"""What the tests of the Python layer share."""

from contextlib import contextmanager

import torch

from tests.support.compare import F32, F64, assert_close, leaf, randn

FORWARD, BACKWARD = "sdpa::attention_forward", "sdpa::attention_backward"


def qkv(rows=7, keys=9, dim=8, *, lead=(2, 3), dtype=F32):
    return [randn(*lead, length, dim, dtype=dtype) for length in (rows, keys, keys)]


@contextmanager
def operator_calls():
    """Yields a list that, after the block, holds `(name, input shapes)` of every operator run."""
    calls = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield calls
    calls += [(event.name, event.input_shapes) for event in profile.function_events]


def names(calls):
    return {name for name, _ in calls}


def assert_same_function(ours, exact, inputs):
    """`ours` agrees with `exact`, run in float64, in its output and in all gradients."""
    given, wide = [leaf(t) for t in inputs], [leaf(t, F64) for t in inputs]
    out, want = ours(*given), exact(*wide)
    assert_close(out, want)
    upstream = randn(*out.shape, dtype=out.dtype)
    grads = torch.autograd.grad(out, given, upstream, materialize_grads=True)
    wants = torch.autograd.grad(want, wide, upstream.double())
    for index, (grad, want_grad) in enumerate(zip(grads, wants, strict=True)):
        assert_close(grad, want_grad, out.dtype, f"gradient {index}")
