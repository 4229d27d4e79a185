"""One table declares the options, and nothing ignores one that it does not list."""

import inspect
from dataclasses import replace

import pytest
import torch

import sdpa
from sdpa._backends.cpu import CPU
from sdpa._backends.kernel import KernelBackend
from sdpa._backends.reference import REFERENCE
from sdpa._core import options
from sdpa._core.problem import Problem
from sdpa._core.softmax import Upstream
from sdpa._dispatch.ranking import BACKENDS
from sdpa.flex_attention import create_block_mask
from tests.support import oracle
from tests.support.compare import F64, assert_close, leaf, randn
from tests.support.spying import qkv

each_option = pytest.mark.parametrize("option", options.OPTIONS, ids=lambda option: option.name)


def giving(option):
    value = torch.zeros(1) if option.is_tensor else type(option.default)(option.default + 1)
    return replace(Problem(*qkv(), 1.0), **{option.name: value})


def test_the_operators_have_the_tables_schemas():
    for name in ("attention", "triton_attention"):
        for way, schema in (
            ("forward", options.forward_schema),
            ("backward", options.backward_schema),
        ):
            registered = getattr(torch.ops.sdpa, f"{name}_{way}").default._schema
            assert registered == torch._C.parse_schema(f"sdpa::{name}_{way}{schema()}")


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_a_backend_lists_only_real_options(backend):
    assert set(backend.options) <= {*options.NAMES, "return_lse", "score_mod", "block_mask"}


@each_option
def test_a_backend_declines_what_it_does_not_list(option):
    others = tuple(name for name in CPU.options if name != option.name)
    backend = KernelBackend("partial", others, CPU.operators)
    assert backend.why_not(giving(option)) == f"takes no {option.name}"
    assert backend.why_not(Problem(*qkv(), 1.0)) is None
    assert option.is_tensor or option.is_given(option.default - 1)


@pytest.mark.parametrize("option", [o for o in options.OPTIONS if o.bounds], ids=lambda o: o.name)
def test_the_operator_holds_each_number_to_its_bounds(option):
    with pytest.raises(RuntimeError, match=f"{option.name} must be between"):
        CPU.operators.forward(*qkv(), 1.0, **{option.name: option.bounds[0] - 1})


# For each keyword of `attention`, a value that changes the result of this call.
BASE = {"causal": True}
CHANGES = {
    "mask": torch.arange(9).view(1, 1, 1, 9) != 1,
    "causal": False,
    "window": (1, 0),
    "align": "top_left",
    "scale": 2.0,
    "softcap": 0.5,
    "alibi_slopes": torch.ones(3),
    "sinks": torch.ones(3),
    "dropout_p": 0.5,
    "return_lse": True,
    "score_mod": lambda score, *indices: 2 * score,
    "block_mask": create_block_mask(lambda b, h, i, j: j != 1, None, None, 7, 9, "cpu"),
}


@pytest.mark.parametrize("name", list(inspect.signature(sdpa.attention).parameters)[3:])
def test_the_short_path_ignores_no_keyword(name):
    inputs = qkv()
    if name in options.SCALES:
        with pytest.raises(RuntimeError, match="come with scales"):
            sdpa.attention(*inputs, **{name: torch.ones(())})
        return
    changed = sdpa.attention(*inputs, **BASE | {name: CHANGES[name]})
    assert isinstance(changed, tuple) or not changed.allclose(sdpa.attention(*inputs, **BASE))


@pytest.mark.parametrize("name", ["cpu", "torch", "reference"])
def test_every_backend_has_a_backward(name):
    inputs, grad_out = [*qkv(), randn(1, 3, 7, 9)], randn(2, 3, 7, 8)
    problem = Problem(*inputs[:3], 0.3, inputs[3], window_right=2)
    upstream = Upstream(grad_out, None, *REFERENCE.forward(problem))
    exact = [leaf(tensor, F64) for tensor in inputs]
    out = oracle.attention(*exact[:3], mask=exact[3], scale=0.3, window=(None, 2), align="top_left")
    wants = torch.autograd.grad(out, exact, grad_out.double())
    for got, want in zip(BACKENDS[name].backward(problem, upstream, True), wants, strict=True):
        assert_close(got, want)
