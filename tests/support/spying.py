"""Small calls, and what they do: the operators that run, and the memory that they take."""

from contextlib import contextmanager
from itertools import accumulate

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


def peak_tensor_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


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
