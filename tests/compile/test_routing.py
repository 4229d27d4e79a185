"""Compiled code follows `activate()`, whatever the compiler's caches hold."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import core_aten_decompositions
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa
from tests.support import oracle
from tests.support.compare import assert_close, randn
from tests.support.spying import FORWARD, assert_same_function, names, operator_calls, qkv


def stock(*inputs):
    return F.scaled_dot_product_attention(*inputs)


def is_routed(compiled):
    inputs = qkv()
    compiled(*inputs)  # Tracing shows in the profile too.
    with operator_calls() as calls:
        out = compiled(*inputs)
    assert_close(out, oracle.attention(*inputs))
    return FORWARD in names(calls)


def test_a_compiled_function_follows_the_switch_and_compiles_once_for_each_side():
    with sdpa.activate():
        pass
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(stock, backend=counter, fullgraph=True)
    for _ in range(2):
        assert not is_routed(compiled)
        with sdpa.activate():
            assert is_routed(compiled)
    assert counter.frame_count == 2


def test_a_warm_cache_on_disk_serves_each_side_its_own_code():
    def compile_afresh():
        torch.compiler.reset()
        counters.clear()
        return is_routed(torch.compile(stock)), counters["inductor"]["fxgraph_cache_hit"] > 0

    tag = torch.compiler.config.cache_key_tag
    for is_warm in (False, True):
        assert compile_afresh() == (False, is_warm)
        with sdpa.activate(), ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(compile_afresh).result() == (True, is_warm)
    assert torch.compiler.config.cache_key_tag == tag


FIRST_ACTIVATION = """
import sys, torch, sdpa
from tests.support.spying import FORWARD, names, operator_calls, qkv
if sys.argv[1] == "before":
    sdpa.activate()
    assert "torch._dynamo" not in sys.modules
attend = lambda *inputs: torch.nn.functional.scaled_dot_product_attention(*inputs)
compiled = torch.compile(attend, backend="aot_eager")
compiled(*qkv())
for switch in (sdpa.activate, sdpa.deactivate):
    switch()
    compiled(*qkv())
    with operator_calls() as calls:
        compiled(*qkv())
    assert (FORWARD in names(calls)) == (switch is sdpa.activate)
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_first_activation_may_come_before_or_after_compiling(when, request):
    command = [sys.executable, "-c", FIRST_ACTIVATION, when]
    subprocess.run(command, cwd=request.config.rootpath, check=True)


def test_compiled_routed_calls_follow_the_forced_backend():
    compiled = torch.compile(stock, backend="aot_eager", fullgraph=True)
    with sdpa.activate():
        assert is_routed(compiled)
        with sdpa.backend("reference"):
            assert not is_routed(compiled)


def test_sdpa_kernel_holds_inside_compiled_code():
    def by_formula(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return stock(*inputs)

    with sdpa.activate():
        assert not is_routed(torch.compile(by_formula, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_routing_holds_in_compiled_inference(mode):
    with sdpa.activate(), mode():
        assert is_routed(torch.compile(stock, backend="aot_eager", fullgraph=True))


def test_a_compiled_encoder_layer_is_routed():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    tokens = randn(2, 128, 16)
    with torch.no_grad():
        want = layer(tokens)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        with sdpa.activate():
            compiled(tokens)
            with operator_calls() as calls:
                assert_close(compiled(tokens), want)
    assert FORWARD in names(calls)


def test_dynamo_leaves_our_kernels_alone_below_a_frame_that_it_skips():
    counter = CompileCounterWithBackend("eager")

    @torch.compile(backend=counter)
    def uncompilable(query, key, value):
        for _ in range(2):
            torch._dynamo.graph_break()  # In a loop, this makes Dynamo give up on the frame.
            out = F.scaled_dot_product_attention(query, key, value)
        return out

    with sdpa.activate():
        assert is_routed(uncompilable)
    assert counter.frame_count == 0


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_call_of_pytorchs_function_is_routed_when_it_runs(strict):
    class Stock(torch.nn.Module):
        def forward(self, query, key, value):
            return stock(query, key, value)

    with sdpa.activate():
        program = torch.export.export(Stock(), tuple(qkv()), strict=strict).module()
        assert is_routed(program)
    assert not is_routed(program)


def is_lowered(graph):
    operators = [node.target for node in graph.nodes if hasattr(node.target, "tags")]
    return bool(operators) and all(torch.Tag.core in operator.tags for operator in operators)


@pytest.mark.parametrize("lead", [(2, 3), (3,)])
@pytest.mark.parametrize("is_active", [False, True])
def test_lowering_reaches_core_operators(lead, is_active):
    class Stock(torch.nn.Module):
        def forward(self, query, key, value):
            return stock(query, key, value)

    inputs = qkv(lead=lead)
    sdpa.activate()
    if not is_active:
        sdpa.deactivate()
    exported = torch.export.export(Stock(), tuple(inputs))
    lowered, kept = exported.run_decompositions(), exported.run_decompositions({})
    traced = make_fx(stock, core_aten_decompositions(), "fake")(*inputs)
    assert is_lowered(lowered.graph) and "sdpa" not in traced.code
    assert "aten.scaled_dot_product_attention" in kept.graph_module.code
    for program in (lowered.module(), kept.module(), traced):
        assert_close(program(*inputs), oracle.attention(*inputs))


def test_compiled_code_may_change_the_inputs_of_an_unfused_call_in_place():
    def residual(x, memory):
        hidden = x * 1
        hidden += stock(hidden, memory, memory)
        return hidden

    def exact(x, memory):
        return x + oracle.attention(x, memory, memory)

    with sdpa.activate():
        compiled = torch.compile(residual, backend="aot_eager", fullgraph=True)
        assert_same_function(compiled, exact, qkv(lead=(3,))[:2])
