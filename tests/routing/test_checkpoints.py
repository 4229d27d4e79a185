"""A checkpoint is recomputed as its forward was routed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import sdpa
from tests.support.compare import leaf
from tests.support.spying import qkv

each_kind = pytest.mark.parametrize("reentrant", [False, True])


def in_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@contextmanager
def activated_by_another_thread():
    in_new_thread(sdpa.activate)
    yield
    in_new_thread(sdpa.deactivate)


@contextmanager
def activated_for_math_only():
    with sdpa.activate(), sdpa_kernel(SDPBackend.MATH):
        yield


def layer(*inputs):
    """The two libraries drop different weights, so the gradients show which one ran."""
    return F.scaled_dot_product_attention(*inputs, dropout_p=0.3).sin()


class Identity(torch.autograd.Function):
    """It takes a node number even where autograd is off."""

    forward = backward = staticmethod(lambda ctx, tensor: tensor.clone())


def gradients(run, around_forward, around_backward, backward_runner=lambda work: work()):
    def train():
        torch.manual_seed(0)
        inputs = [leaf(tensor) for tensor in qkv()]
        with around_forward():
            loss = run(*inputs).sum()
        with around_backward():
            backward_runner(loss.backward)
        return torch.cat([tensor.grad.flatten() for tensor in inputs])

    with sdpa.activate():  # Until the first activation, calls go unseen.
        pass
    return in_new_thread(train)


@each_kind
@pytest.mark.parametrize(
    ("around_forward", "around_backward"),
    [
        (sdpa.activate, nullcontext),
        (nullcontext, sdpa.activate),
        (activated_by_another_thread, nullcontext),
        (activated_for_math_only, sdpa.activate),
        (sdpa.activate, activated_for_math_only),
    ],
)
def test_after_a_switch(reentrant, around_forward, around_backward):
    recomputed = partial(checkpoint, layer, use_reentrant=reentrant)
    want = gradients(layer, around_forward, nullcontext)
    assert torch.equal(gradients(recomputed, around_forward, around_backward), want)


@each_kind
@pytest.mark.parametrize("around", [sdpa.activate, nullcontext])
def test_in_another_thread(reentrant, around):
    recomputed = partial(checkpoint, layer, use_reentrant=reentrant)
    want = gradients(layer, around, around)
    assert torch.equal(gradients(recomputed, around, around, in_new_thread), want)


@each_kind
@pytest.mark.parametrize(
    ("outer", "inner"), [(nullcontext, sdpa.activate), (sdpa.activate, activated_for_math_only)]
)
def test_a_block_inside_a_checkpoint_keeps_its_extent(reentrant, outer, inner):
    def layers(query, key, value):
        hidden = layer(query, key, value)
        with inner():
            return layer(Identity.apply(hidden), key, value)

    recomputed = partial(checkpoint, layers, use_reentrant=reentrant)
    assert torch.equal(gradients(recomputed, outer, outer), gradients(layers, outer, outer))


@each_kind
def test_nested_checkpoints(reentrant):
    inner = partial(checkpoint, layer, use_reentrant=reentrant)
    nested = partial(checkpoint, lambda *inputs: inner(*inputs).cos(), use_reentrant=reentrant)
    want = gradients(lambda *inputs: layer(*inputs).cos(), sdpa.activate, nullcontext)
    assert torch.equal(gradients(nested, sdpa.activate, nullcontext), want)


@each_kind
def test_a_thread_with_a_past_of_its_own_runs_anothers_backward(reentrant):
    recomputed = partial(checkpoint, layer, use_reentrant=reentrant)

    def after_its_own_checkpoint(work):
        with sdpa.activate():
            recomputed(*[leaf(tensor).cos().cos() for tensor in qkv()]).sum().backward()
        inputs = [leaf(tensor) for tensor in qkv()]
        torch.manual_seed(0)
        in_new_thread(lambda: work(*inputs).sum()).backward()
        return inputs[0].grad

    def train(work):
        torch.manual_seed(1)
        return in_new_thread(lambda: after_its_own_checkpoint(work))

    assert torch.equal(train(recomputed), train(layer))
