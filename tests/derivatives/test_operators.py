"""The derivative operators called directly: their checks, fakes, batching rules and FLOPs."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import sdpa
from tests.support.compare import BF16, F32, leaf, randn
from tests.support.derivatives import derive
from tests.support.inputs import qkv
from tests.support.triton.optional import interpreted, needs_triton

ops = torch.ops.sdpa
NAMES = [
    *("attention_backward_with_slopes", "attention_tangent", "attention_backward_tangent"),
    "derivative",
    pytest.param("triton_attention_tangent", marks=needs_triton),
]


@pytest.fixture(params=NAMES)
def call(request):
    """An operator, and by name the arguments of one of its real calls."""
    operator, found = getattr(ops, request.param).default, []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is operator:
                found.append([x.detach() if torch.is_tensor(x) else x for x in args])
            return op(*args, **(kwargs or {}))

    def attend(query, key, value, mask, sinks, slopes):
        options = {"mask": mask, "sinks": sinks, "alibi_slopes": slopes, "return_lse": True}
        return sdpa.attention(query.transpose(1, 2), key, value, **options)

    query, key, value = qkv(5, 7, 4, BF16, batch=2, kv_heads=1)
    inputs = query.transpose(1, 2).contiguous(), key, value, randn(5, 7), randn(2), randn(2)
    is_triton = request.param.startswith("triton")
    with interpreted() if is_triton else nullcontext():
        with sdpa.backend("triton" if is_triton else "cpu"), Spy():
            derive(attend, "ff" if request.param == "derivative" else "rf")(*inputs)
        names = [each.name for each in operator._schema.arguments]
        yield operator, dict(zip(names, found[-1], strict=False))


def test_the_fake_agrees(call):
    operator, arguments = call
    torch.library.opcheck(
        operator, tuple(arguments.values()), test_utils=("test_schema", "test_faketensor")
    )
    on_meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments)
    for real, fake in zip(operator(**arguments), operator(**on_meta), strict=True):
        assert (real.shape, real.dtype) == (fake.shape, fake.dtype)
        assert real.numel() == 0 or real.stride() == fake.stride()


def test_every_tensor_is_checked(call):
    operator, arguments = call
    # The formula reads none of forward's results.
    unread = ("out", "row_max", "row_sum") if operator is ops.derivative.default else ()
    for name, tensor in arguments.items():
        if torch.is_tensor(tensor) and name not in unread:
            for bad in (tensor.long(), tensor[None], torch.cat([tensor] * 3, -1)):
                with pytest.raises(RuntimeError, match=r"must|needs"):
                    operator(**arguments | {name: bad})


@pytest.mark.parametrize("call", NAMES[1:3] + NAMES[4:], indirect=True)
@pytest.mark.parametrize("name", ["mask", "sinks", "alibi_slopes"])
def test_a_tangent_needs_its_variable(call, name):
    operator, arguments = call
    with pytest.raises(RuntimeError, match=f"(tangent_{name}|needs_mask_grad) needs"):
        operator(**arguments | {name: None})


@pytest.mark.parametrize("call", ["derivative"], indirect=True)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernels": "other"}, "kernels must be one of"),
        ({"modes": "fx"}, "modes must be"),
        ({"modes": "f"}, "directions must have 6 entries, got 18"),
        ({"wanted": [True]}, "wanted must have 2 entries"),
        ({"directions": [randn(3)] * 18}, "directions must"),
        ({"sinks": None}, "directions needs a floating-point sinks"),
        ({"score_program": [1]}, "take no programs"),
    ],
)
def test_a_derivative_is_checked(call, change, message):
    operator, arguments = call
    with pytest.raises(RuntimeError, match=message):
        operator(**arguments | change)


def test_vmap(call):
    operator, arguments = call
    values = torch.stack([arguments["value"], arguments["value"] * 2])
    mapped = func.vmap(lambda value: operator(**arguments | {"value": value}))(values)
    for got, want in zip(mapped, operator(**arguments | {"value": values[1]}), strict=True):
        torch.testing.assert_close(got[1], want)


@pytest.mark.parametrize("call", NAMES[:3], indirect=True)
def test_a_kernels_operator_refuses_a_derivative(call):
    operator, arguments = call
    query = arguments.pop("query")
    result = operator(**arguments, query=leaf(query))[0]
    with pytest.raises(RuntimeError, match="has no derivative"):
        result.sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has no derivative"):
        operator(**arguments, query=forward_ad.make_dual(query, query))


@pytest.mark.parametrize(("modes", "products"), [("f", 2 + 5), ("rf", 2 + 5 + 5 + 5 + 12)])
def test_flops(on_cpu, modes, products):
    def attend(attention, *inputs):
        return (attention(*inputs),)

    with FlopCounterMode(display=False) as counter:
        derive(partial(attend, sdpa.attention), modes)(*qkv(5, 7, 4, F32, heads=3))
    assert counter.get_total_flops() == products * 2 * 3 * 5 * 7 * 4
