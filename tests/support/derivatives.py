"""Any derivative of a function, by `torch.func`, along directions that repeat at every dtype."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import func

from sdpa._ops import derivative
from tests.support.compare import F64, assert_close

TANGENT, BACKWARD_TANGENT = "sdpa::attention_tangent", "sdpa::attention_backward_tangent"
SECOND = ("rr", "rf", "fr")


def direction(like, seed):
    """Eighths, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(like.shape, generator=generator) * 8).round().div(8).to(like)


def derive(function, modes):
    """`function` maps tensors to a tuple. `modes` has r or f for each step, from the first.

    Each step's directions depend on the inputs, as those of a loss do. Later steps therefore
    differentiate by the directions too.
    """
    if not modes:
        return function
    inner = derive(function, modes[:-1])

    def along(tensors):
        # Element by element: a factor shared by all would get a sum that cancels in 16 bits.
        ones = [1 + (each - each.detach()) for each in (x.nan_to_num(0) for x in tensors)]
        seeds = enumerate(ones, 10 * len(modes))
        return tuple(direction(each, seed) * each for seed, each in seeds)

    def derived(*inputs):
        if modes[-1] == "f":
            return func.jvp(inner, inputs, along(inputs))[1]
        results, pull_back = func.vjp(inner, *inputs)
        return pull_back(along(results))

    return derived


def assert_same_derivative(ours, exact, modes, inputs, place=lambda tensor: tensor, dtype=F64):
    """`dtype` is that of the call, where none of the differentiated `inputs` need have it."""
    dense = [place(each).clone() if 0 in each.stride() else place(each) for each in inputs]
    got = derive(ours, modes)(*dense)
    wants = derive(exact, modes)(*[each.to(F64).contiguous() for each in inputs])
    coarsest = max(dtype, *(each.dtype for each in inputs), key=lambda each: torch.finfo(each).eps)
    for index, (result, want) in enumerate(zip(got, wants, strict=True)):
        assert_close(result, want, coarsest, f"result {index} of {modes}")


@contextmanager
def formula_calls():
    """Yields a mock that counts the derivatives which no kernel computes."""
    in_blocks = derivative.derivative_in_blocks
    with mock.patch.object(derivative, "derivative_in_blocks", wraps=in_blocks) as spy:
        yield spy
