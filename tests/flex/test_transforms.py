"""Functions under PyTorch's modes and transforms."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa
from sdpa.flex_attention import create_block_mask, flex_attention
from tests.support.compare import BF16, F64, assert_close, randn
from tests.support.flex import FLEX_FORWARD, assert_alike, causal, exact, inputs, learned
from tests.support.flex_functions import score_function
from tests.support.spying import names, operator_calls

ROWS = 12


def biased(table):
    return lambda s, b, h, i, j: s * table[h, 0].sigmoid() + table[h, i - j].sin()


def ours(query, key, value, table):
    blocks = create_block_mask(causal, None, None, ROWS, ROWS, "cpu", 4)
    return flex_attention(query, key, value, biased(table), blocks)


def plain(query, key, value, table):
    return exact(query, key, value, biased(table), causal)


def tensors(dtype=F64):
    return (*inputs(ROWS, dtype=dtype), learned(2, ROWS, dtype=dtype))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, on_cpu):
    *qkv, table = given = tensors()
    checkpoint(lambda *qkv: ours(*qkv, table), *qkv, use_reentrant=reentrant).sin().sum().backward()
    for tensor, want in zip(
        given, torch.autograd.grad(plain(*given).sin().sum(), given), strict=True
    ):
        assert_close(tensor.grad, want)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_autocast_rounds_the_inputs_but_not_the_function(backend):
    qkv, (score_mod, learning) = inputs(), score_function("second product")
    with sdpa.backend(backend):
        with torch.autocast("cpu", BF16):
            got = flex_attention(*qkv, score_mod)
        assert torch.equal(got, flex_attention(*[each.to(BF16) for each in qkv], score_mod))
    assert_alike(got, exact(*qkv, score_mod), [*qkv, *learning])


def test_what_inference_mode_made_may_be_used_in_training(on_cpu):
    qkv = inputs(ROWS)
    with torch.inference_mode():
        table, blocks = randn(2, ROWS), create_block_mask(causal, 1, 1, ROWS, ROWS, "cpu", 4)
        assert_close(flex_attention(*qkv, biased(table), blocks), plain(*qkv, table))
    assert_alike(flex_attention(*qkv, biased(table), blocks), plain(*qkv, table.clone()), qkv)


def test_a_captured_tensor_may_learn_alone(on_cpu):
    *qkv, table = tensors()
    qkv = [each.detach() for each in qkv]
    assert_alike(ours(*qkv, table), plain(*qkv, table), [table])


@pytest.mark.parametrize("mapped", [(0, 0, 0, None), (None, None, None, 0), (0, None, None, 0)])
def test_vmap_runs_the_kernels(mapped):
    given = [
        each if dim is None else learned(3, *each.shape, dtype=F64)
        for each, dim in zip(tensors(), mapped, strict=True)
    ]
    with operator_calls() as calls:
        got = torch.vmap(ours, mapped)(*given)
    assert FLEX_FORWARD in names(calls)
    assert_alike(got, torch.vmap(plain, mapped)(*given), given)


def test_vmap_over_what_a_mask_captures():
    def attend(reach):
        def mask_mod(b, h, i, j):
            return (i - j).abs() <= reach

        return flex_attention(*qkv, None, create_block_mask(mask_mod, 1, 1, ROWS, ROWS, "cpu", 4))

    qkv, reaches = inputs(ROWS), torch.tensor([0, 3, 9])
    assert_alike(torch.vmap(attend)(reaches), torch.stack([attend(x) for x in reaches]), qkv)


def gradient(attend):
    return torch.func.grad(lambda *given: attend(*given).sin().sum(), (0, 1, 2, 3))


def per_sample_gradient(attend):
    return lambda query, *rest: torch.vmap(lambda x: gradient(attend)(x, *rest))(
        torch.stack([query, -query])
    )


def tangent(attend):
    return lambda *given: torch.func.jvp(attend, given, given)


def dual_table(attend):
    def run(*given):
        with forward_ad.dual_level():
            table = forward_ad.make_dual(given[3].detach(), given[3].cos())
            return forward_ad.unpack_dual(attend(*given[:3], table))

    return run


def second_derivative(attend):
    def run(*given):
        grads = torch.autograd.grad(attend(*given).sin().sum(), given, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), given)

    return run


def batched_gradients(attend):
    def run(*given):
        out = attend(*given)
        return torch.autograd.grad(out, given, torch.stack([out, out.cos()]), is_grads_batched=True)

    return run


@pytest.mark.parametrize(
    "transform",
    [gradient, per_sample_gradient, tangent, dual_table, second_derivative, batched_gradients],
)
def test_derivatives(transform):
    given = tensors()
    for got, want in zip(transform(ours)(*given), transform(plain)(*given), strict=True):
        assert_close(got, want)


def test_flops_are_counted_as_without_functions(on_cpu):
    def flops(attend):
        with FlopCounterMode(display=False) as counter:
            attend(*inputs(ROWS)).sum().backward()
        return counter.get_total_flops()

    assert flops(partial(ours, table=learned(2, ROWS))) == flops(sdpa.attention) > 0


def test_the_meta_device_gives_shapes():
    query, key, value, table = (each.to("meta") for each in tensors())
    blocks = create_block_mask(causal, None, None, ROWS, ROWS, "meta")
    assert flex_attention(query, key, value[..., :3], biased(table), blocks).shape == (
        2,
        2,
        ROWS,
        3,
    )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls[operator.name()] = operator, args, kwargs
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["classify_blocks", "flex_forward", "flex_backward"])
def test_opcheck(name, on_cpu):
    def as_input(tensor):
        return tensor.detach().requires_grad_(name == "flex_forward" and tensor.is_floating_point())

    with Recorder() as recorder:
        ours(*tensors()).sum().backward()
    operator, args, kwargs = recorder.calls[f"sdpa::{name}"]
    args = torch.utils._pytree.tree_map_only(torch.Tensor, as_input, args)
    assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}
