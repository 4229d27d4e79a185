"""PyTorch's own `flex_attention` under `activate()`."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import flex_attention as bound_before
from torch.utils.checkpoint import checkpoint

import sdpa
from tests.support import tiny_models
from tests.support.compare import BF16, assert_close, randn
from tests.support.flex import FLEX_BACKWARD, FLEX_FORWARD, assert_alike, causal, exact, inputs
from tests.support.flex_functions import score_function
from tests.support.spying import names, operator_calls

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]

slow = partial(pytest.param, marks=pytest.mark.slow)
COMPILERS = [None, "aot_eager", slow("inductor")]


def compiled(function, compiler):
    return torch.compile(function, backend=compiler, fullgraph=True) if compiler else function


def detached(tensors):
    return [each.detach() for each in tensors]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_it_trains_while_activated_and_is_pytorchs_again_afterwards(compiler):
    qkv, (score_mod, tensors) = inputs(), score_function("relative")
    run, blocks = compiled(bound_before, compiler), theirs.create_block_mask(causal, 1, 1, 20, 20)
    for _ in range(2):
        with sdpa.activate():
            run(*qkv, score_mod, blocks)
            with operator_calls() as calls:
                want = exact(*qkv, score_mod, causal)
                assert_alike(run(*qkv, score_mod, blocks), want, [*qkv, *tensors])
            assert {FLEX_FORWARD, FLEX_BACKWARD} <= names(calls)
        with pytest.raises(Exception, match="does not support backward on CPU"):
            run(*qkv, None, blocks)
        with operator_calls() as calls:
            assert_close(run(*detached(qkv), None, blocks), exact(*qkv, None, causal))
        assert FLEX_FORWARD not in names(calls)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_inference_is_routed_too(compiler):
    qkv, (score_mod, _) = detached(inputs()), score_function("alibi")
    with sdpa.activate(), operator_calls() as calls:
        request = theirs.AuxRequest(lse=True)
        out, aux = compiled(theirs.flex_attention, compiler)(*qkv, score_mod, return_aux=request)
    assert FLEX_FORWARD in names(calls) and type(aux) is theirs.AuxOutput
    assert_close(out, exact(*qkv, score_mod))


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_autocast_gives_mixed_inputs_one_dtype(compiler):
    # Rotary embeddings leave queries and keys in float32, beside values that autocast narrowed.
    query, key, value = inputs()
    with sdpa.activate(), torch.autocast("cpu", BF16):
        got = compiled(bound_before, compiler)(query, key, value.to(BF16))
    assert got.dtype == BF16
    assert_alike(got, exact(query, key, value), [query, key, value])


class Doubled(torch.autograd.Function):
    """Of the old kind, which vmap refuses."""

    @staticmethod
    def forward(ctx, x):
        return torch.special.erfc(x) * 2

    @staticmethod
    def backward(ctx, grad):
        return grad


def typed(s, b, h, i, j):
    return s * 2 if isinstance(s, torch.Tensor) else s


def mask_for(batch):
    return theirs.create_block_mask(causal, batch, 1, 20, 20, "cpu")


STOCK_PROGRAMS = {
    "old autograd.Function": lambda: {"score_mod": lambda s, b, h, i, j: Doubled.apply(s)},
    "inexpressible": lambda: {"score_mod": lambda s, b, h, i, j: s.lgamma()},
    "type test": lambda: {"score_mod": typed},
    "narrower keys": lambda: {"key": randn(2, 2, 20, 8).half(), "value": randn(2, 2, 20, 8).half()},
    "one entry of keys": lambda: {
        "key": randn(1, 2, 20, 8),
        "value": randn(1, 2, 20, 8),
        "block_mask": mask_for(2),
    },
    "kernel options": lambda: {"kernel_options": {"BLOCK_M": 16}, "scale": 2},
}


@pytest.mark.parametrize("compiler", [None, slow("aot_eager")])
@pytest.mark.parametrize("name", STOCK_PROGRAMS)
def test_what_works_on_stock_pytorch_still_works(name, compiler):
    arguments = dict(zip(("query", "key", "value"), detached(inputs()), strict=True))
    arguments |= STOCK_PROGRAMS[name]()
    want = compiled(bound_before, compiler)(**arguments)
    with sdpa.activate():
        assert_close(compiled(bound_before, compiler)(**arguments), want)


def test_errors_without_gradients_are_pytorchs():
    query, key, value = detached(inputs(heads=4, key_heads=2))
    with sdpa.activate(), pytest.raises(ValueError, match="Try setting enable_gqa=True"):
        bound_before(query, key, value)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_as_it_ran(reentrant):
    qkv, (score_mod, _) = inputs(), score_function("softcap")
    with sdpa.activate():
        out = checkpoint(bound_before, *qkv, score_mod, use_reentrant=reentrant)
    out.sum().backward()
    assert_close(qkv[0].grad, torch.autograd.grad(exact(*qkv, score_mod).sum(), qkv[0])[0])


class Stock(torch.nn.Module):
    def forward(self, *qkv):
        return bound_before(*qkv, lambda s, b, h, i, j: s * 2)


@pytest.mark.parametrize("learner", range(3))
def test_a_program_is_exported_with_us_if_any_input_learns(learner):
    qkv = tuple(detached(inputs()))
    qkv[learner].requires_grad_()
    with sdpa.activate():
        program = torch.export.export(Stock(), qkv)
    want = exact(*qkv, lambda s, b, h, i, j: s * 2)
    assert_alike(program.module()(*qkv), want, [qkv[learner]])


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_for_inference_does_not_need_us(strict):
    qkv = tuple(detached(inputs()))
    with sdpa.activate():
        program = torch.export.export(Stock(), qkv, strict=strict)
    assert "sdpa.flex" not in str(program.graph)
    assert_close(program.module()(*qkv), exact(*qkv, lambda s, b, h, i, j: s * 2))


SCRIPT = """
import sys, torch, sdpa
sdpa.activate()
x = torch.randn(1, 1, 8, 8, requires_grad=True)
sdpa.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + j).sum().backward()
assert "torch._dynamo" not in sys.modules and "torch.nn.attention.flex_attention" not in sys.modules
from torch.nn.attention.flex_attention import flex_attention
flex_attention(x, x, x).sum().backward()
"""


def test_activating_imports_no_compiler_and_reaches_a_later_import(request):
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore:_compile flag")
@pytest.mark.parametrize("stance", ["force_eager", slow("default")])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_transformers_model_trains(kind, stance):
    model = tiny_models.tiny(kind, implementation="flex_attention").train()
    twin, batch = tiny_models.eager_twin(model), tiny_models.batch("right")
    is_token = batch["attention_mask"].bool()
    with sdpa.activate(), torch.compiler.set_stance(stance), operator_calls() as calls:
        tiny_models.assert_trains_alike(model, twin, lambda each: each(**batch).logits[is_token])
    assert FLEX_BACKWARD in names(calls)
