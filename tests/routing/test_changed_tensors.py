"""What a program may do to the tensors of a routed call, before its backward and after."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sdpa
from tests.support.compare import assert_close, leaf
from tests.support.spying import peak_tensor_bytes, qkv


def attend(*arguments, **options):
    with sdpa.activate(), sdpa.backend("cpu"):
        return F.scaled_dot_product_attention(*arguments, **options)


UNFUSED = {
    "three dimensions": ([(3, 7, 8), (3, 9, 8), (3, 9, 8), (7, 9)], {}),
    "dropout": ([(2, 3, 7, 8), (2, 3, 9, 8), (2, 3, 9, 8), (7, 9)], {"dropout_p": 1e-12}),
    "value dim": ([(2, 3, 7, 8), (2, 3, 9, 8), (2, 3, 9, 5), (7, 9)], {}),
    "shared keys": ([(2, 3, 7, 8), (1, 3, 9, 8), (1, 3, 9, 8), (7, 9)], {}),
    "a 3-D mask": ([(2, 3, 7, 8), (2, 3, 9, 8), (2, 3, 9, 8), (3, 7, 9)], {}),
}


@pytest.mark.parametrize("call", UNFUSED)
@pytest.mark.parametrize("changed", [0, 1, 3, 4], ids=["query", "key", "mask", "out"])
def test_the_tensors_of_an_unfused_call_may_change_before_backward(call, changed):
    shapes, options = UNFUSED[call]
    leaves = [leaf(torch.randn(shape)) for shape in shapes[:3]]
    mask = torch.randn(shapes[3])

    def gradients(function):
        tensors = [tensor * 1 for tensor in (*leaves, mask)]
        tensors.append(function(*tensors, **options))
        tensors[changed].mul_(2)
        return torch.autograd.grad(tensors[4].sin().sum(), leaves)

    for got, want in zip(gradients(attend), gradients(F.scaled_dot_product_attention), strict=True):
        assert_close(got, want)


def test_an_expanded_mask_is_copied_at_its_own_size():
    inputs, mask = map(leaf, qkv(2048, 2048, lead=(1, 1))), torch.ones(2048, dtype=torch.bool)
    mask = mask.expand(2048, -1)
    assert peak_tensor_bytes(lambda: attend(*inputs, mask).sum().backward()) < mask.nbytes / 2


def test_the_programs_tensors_stay_where_they_are_and_can_be_resized():
    mask = torch.ones(7, 9, dtype=torch.bool)
    view, out = np.from_dlpack(mask), attend(*map(leaf, qkv(lead=(3,))), mask)
    mask.zero_()
    assert not view.any()
    out.sum().backward()
    assert mask.resize_(20, 20).fill_(True).all()
