"""The profiler, the flop counter and PyTorch's determinism switch; and what importing costs."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import sdpa
from sdpa import flash_attn
from sdpa._core.problem import Problem
from tests.support.compare import leaf, randn
from tests.support.spying import BACKWARD, FORWARD, qkv


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("backend", ["cpu", "torch", "reference"])
def test_the_profiler_names_each_call_after_its_backend(backend):
    inputs = [leaf(tensor) for tensor in qkv()]
    with sdpa.backend(backend), torch.profiler.profile() as profile:
        sdpa.attention(*inputs).sum().backward()
        with torch.no_grad():
            sdpa.attention(*inputs)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts[f"sdpa::{backend}"] == 2
    assert (FORWARD in counts and BACKWARD in counts) == (backend == "cpu")


def test_no_range_is_opened_while_the_profiler_is_off(monkeypatch):
    monkeypatch.setattr("sdpa._dispatch.plan.profiler_range", None)
    assert sdpa.attention(*qkv(), sinks=randn(3)).shape == (2, 3, 7, 8)


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def test_dense_flops_are_pytorchs():
    shapes = (2, 4, 7, 8), (2, 4, 9, 8), (2, 4, 9, 5)
    query, key, value = (leaf(randn(*shape)) for shape in shapes)
    forward, backward = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 7, 5), *shapes)
    with torch.no_grad():
        assert flops(lambda: sdpa.attention(query, key, value, causal=True)) == forward
        assert flops(lambda: sdpa.attention(query, key[:, :2], value[:, :1])) == forward
    with sdpa.activate():
        attend = torch.nn.functional.scaled_dot_product_attention
        assert flops(lambda: attend(query, key, value).sum().backward()) == forward + backward
        with torch.inference_mode():
            assert flops(lambda: attend(*[randn(*shape) for shape in shapes])) == forward


def test_flops_follow_the_lengths_of_sequences():
    per_score = 2 * 3 * (8 + 8)  # a multiply and an add, by heads, by both head dims
    packed = randn(7, 3, 8), randn(9, 3, 8), randn(9, 3, 8), int32(0, 2, 7), int32(0, 6, 9), 5, 6
    assert flops(lambda: flash_attn.flash_attn_varlen_func(*packed)) == per_score * (2 * 6 + 5 * 3)

    cached = randn(2, 1, 3, 8), randn(2, 50, 3, 8), randn(2, 50, 3, 8)
    lengths = {"cache_seqlens": int32(10, 20), "cache_leftpad": int32(4, 0)}
    assert flops(lambda: flash_attn.flash_attn_with_kvcache(*cached, **lengths)) == per_score * 26


class DeterminismFlags(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.name() in (FORWARD, BACKWARD):
            own = arguments[6:] if op.name() == BACKWARD else arguments
            self.seen[op.name()] = Problem(*own).deterministic
        return op(*arguments, **options or {})


@contextmanager
def deterministic_algorithms(is_on):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("forward", "backward"), [(False, False), (True, True), (False, True)])
def test_the_determinism_switch_reaches_the_operators(forward, backward):
    with DeterminismFlags() as flags:
        with deterministic_algorithms(forward):
            out = sdpa.attention(*map(leaf, qkv()))
        with deterministic_algorithms(backward):
            out.sum().backward()
    assert flags.seen == {FORWARD: forward, BACKWARD: backward}


LIGHT_IMPORT = """
import sys, torch
before = set(sys.modules)
import sdpa
x = torch.randn(1, 1, 2, 4)
with sdpa.activate():
    sdpa.attention(x, x, x, softcap=2.0)
heavy = {"sympy", "torch._dynamo", "transformers", "triton", "torch.distributed.tensor"}
assert not heavy & (set(sys.modules) - before), heavy & set(sys.modules)

from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    sdpa.attention(x, x, x)
assert counter.get_total_flops() == 64
assert callable(sdpa.graphed) and callable(sdpa.distributed.ring_attention) and sdpa.integrations
assert not hasattr(sdpa, "atention")
"""


def test_the_larger_parts_load_on_first_use(request):
    subprocess.run([sys.executable, "-c", LIGHT_IMPORT], cwd=request.config.rootpath, check=True)
