"""16-bit gradients where dP - delta cancels, so that any error in the saved output shows."""

import pytest
import torch

from tests.support import oracle
from tests.support.compare import BF16, F16, F32, F64, assert_close, leaf, randn
from tests.support.conformance.accuracy import errors_beside_unfused
from tests.support.conformance.checks import check, check_drop_in

OPTIONS = {
    "causal": {"causal": True},
    "window": {"window": (3, 0), "softcap": 20.0},
    "sinks": {"sinks": torch.tensor([-2.0, 1.0])},
    "dropout": {"causal": True, "dropout_p": 0.01},
}


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("mean", [8, 64])
@pytest.mark.parametrize("options", OPTIONS)
def test_values_with_a_mean(backend, dtype, mean, options):
    query, key, value = backend.qkv(140, 200, 64, dtype)
    inputs, grad_out = (query * 3, key, value + mean), randn(*query.shape, dtype=dtype)
    for label, ours, unfused in errors_beside_unfused(
        backend, inputs, grad_out, **OPTIONS[options]
    ):
        factor = float(ours.norm() / unfused.norm())
        assert factor < 3, f"{label}: {factor:.1f} times the unfused path's error"


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_the_gradient_of_sinks_feels_no_rounding(backend, dtype):
    """It is one sum over all rows, which may cancel to far less than its terms."""
    inputs, sinks = backend.qkv(130, 127, 64, dtype, heads=4), randn(4) + 3
    grad_out, exact_sinks = randn(*inputs[0].shape, dtype=dtype), leaf(sinks, F64)
    got = check(backend, *inputs, sinks=sinks, wrt=["sinks"], grad_out=grad_out)
    out = oracle.attention(*inputs, sinks=exact_sinks)
    assert_close(got.grad_sinks, *torch.autograd.grad(out, exact_sinks, grad_out.double()), F32)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("shape", [(70, 1), (2, 1, 1), (1, 1)], ids=str)
def test_a_bias_that_is_the_same_for_every_key_has_no_gradient(backend, dtype, shape):
    got = check(backend, *backend.qkv(70, 20, 32, dtype), mask=randn(*shape), wrt=["mask"])
    # Weights rounded to bfloat16 would leave up to 1e-2.
    assert got.grad_mask.abs().max() < 5e-4


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("dropout_p", [0.0, 0.1, 0.3])
def test_one_visible_key_leaves_nothing_for_queries_and_keys(backend, dtype, dropout_p):
    query, key, value = backend.qkv(70, 70, 32, dtype)
    grad_out = randn(*query.shape, dtype=dtype)
    got = check(backend, query, key, value, grad_out=grad_out, window=(0, 0), dropout_p=dropout_p)
    # dP and delta are float32 sums of the same terms. A rounded keep_scale would leave 1e-3.
    assert max(got.grad_query.abs().max(), got.grad_key.abs().max()) < 1e-5
    kept = got.out.any(-1, keepdim=True)
    for result, source in ((got.out, value), (got.grad_value, grad_out)):
        assert torch.equal(result, (kept * source.float() * (1 / (1 - dropout_p))).to(dtype))


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("key_shape", [(4, 6, 8), (4, 4, 6, 8)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_nearly_all_weight_on_one_key(backend, dtype, key_shape, causal):
    """The shapes and range of PyTorch's OpInfo samples."""
    for _ in range(8):
        shapes = (4, 3, 8), key_shape, key_shape
        inputs = [torch.empty(shape).uniform_(-9, 9).to(dtype) for shape in shapes]
        check_drop_in(backend, *inputs, causal=causal)
