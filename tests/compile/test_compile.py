"""Every public function under torch.compile: whole, both ways, once for all lengths."""

from functools import partial

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import sdpa
from sdpa import flash_attn
from tests.support import every_function as functions
from tests.support.compare import assert_close
from tests.support.every_function import (
    LENGTHS,
    assert_same_as_eager,
    everything,
    inputs,
    results_and_gradients,
)

slow = pytest.mark.slow
never_recompiling = partial(torch._dynamo.config.patch, error_on_recompile=True)


def test_the_list_of_functions_is_complete(monkeypatch):
    public = [(flash_attn, name) for name in flash_attn.__all__ if name != "install_alias"]
    public += [(sdpa, name) for name in ("attention", "merge", "scaled_dot_product_attention")]
    called = set()

    def spy(name, function):
        return lambda *arguments, **options: called.add(name) or function(*arguments, **options)

    for module, name in public:
        monkeypatch.setattr(module, name, spy(name, getattr(module, name)))
    everything(*inputs(*LENGTHS[0]))
    assert called == {name for _, name in public}


@pytest.mark.parametrize(
    ("function", "backend"),
    [
        (everything, "aot_eager"),
        (functions.attention, "inductor"),
        pytest.param(everything, "inductor", marks=slow),
    ],
)
def test_one_compilation_serves_all_lengths(function, backend):
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    with never_recompiling():
        for lengths in LENGTHS:
            assert_same_as_eager(compiled, function, inputs(*lengths))


def test_lengths_become_dynamic_at_the_second_compilation():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(functions.dense, backend=counter, fullgraph=True)
    for lengths in LENGTHS:
        tensors = inputs(*lengths)
        assert_close(compiled(*tensors), functions.dense(*tensors))
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("function", "backend", "compile_forward"),
    [
        (functions.attention, "aot_eager", False),
        (functions.varlen, "aot_eager", True),
        pytest.param(everything, "inductor", False, marks=slow),
    ],
)
def test_compiled_autograd(function, backend, compile_forward):
    counter = CompileCounterWithBackend(backend)
    compiler = torch.compile(backend=counter, fullgraph=True, dynamic=True)
    forward = function
    if compile_forward:
        forward = torch.compile(function, backend=backend, dynamic=True)
    for lengths in LENGTHS[:2]:
        tensors = inputs(*lengths)
        want = results_and_gradients(function, tensors)
        with compiled_autograd._enable(compiler), never_recompiling():
            got = results_and_gradients(forward, tensors)
        for pair in zip(got, want, strict=True):
            assert_close(*pair)
    assert counter.frame_count > 0


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_backward_drops_the_weights_that_forward_dropped(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def dropped_weights(query, identity):
        return [sdpa.attention(query, query, identity, dropout_p=0.5) for _ in range(2)]

    query, identity = torch.randn(1, 1, 16, 8), torch.eye(16)[None, None].requires_grad_()
    first, second = dropped_weights(query, identity)
    first.backward(torch.eye(16)[None, None])
    assert_close(identity.grad, first.mT)
    assert not torch.equal(first, second)
    assert not torch.equal(first, dropped_weights(query, identity)[0])
