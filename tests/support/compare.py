"""Comparison of results and gradients with the float64 oracle."""

import torch

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
DTYPES = (F32, BF16, F16, F64)

# The largest error allowed, as a share of the largest expected magnitude, or of FLOOR if greater.
TOLERANCE = {F64: 1e-10, F32: 1e-4, F16: 4e-3, BF16: 2.5e-2}
FLOOR = 0.1


def accumulation_dtype(dtype):
    return F64 if dtype == F64 else F32


def randn(*shape, dtype=F32):
    """Normal values, the same ones up to rounding at every dtype."""
    return torch.randn(shape, dtype=F64).to(dtype)


def leaf(tensor, dtype=None):
    """A fresh leaf. Unless `dtype` converts it, it keeps the tensor's strides and offset."""
    return tensor.detach().to(dtype or tensor.dtype).requires_grad_()


def _widen_alike(got, want, label):
    """Both in float64 with non-finite values zeroed, having checked that those agree."""
    assert got.shape == want.shape, f"{label}: shape {got.shape}, want {want.shape}"
    got, want = (t.detach().to("cpu", F64) for t in (got, want))
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        wrong = int((kind(got) != kind(want)).sum())
        assert not wrong, f"{label}: {kind.__name__} differs in {wrong} of {got.numel()} places"
    return got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0)


def error_limit(want, dtype):
    return TOLERANCE[dtype] * max(float(want.abs().max()), FLOOR)


def assert_close(got, want, dtype=None, label="result"):
    """Shapes, NaNs and infinities agree exactly, and the rest within `dtype`'s tolerance.

    `dtype` is the precision of the computation, by default that of `got`.
    """
    dtype = dtype or got.dtype
    got, want = _widen_alike(got, want, label)
    if got.numel():
        error, limit = float((got - want).abs().max()), error_limit(want, dtype)
        assert error <= limit, f"{label}: error {error:.3g}, limit {limit:.3g}"


def assert_lse_close(got, want, dtype=None, label="lse"):
    """Like `assert_close`, but row by row: one row at finfo.min must not excuse the others."""
    tolerance = TOLERANCE[dtype or got.dtype]
    got, want = _widen_alike(got, want, label)
    if got.numel():
        error = float(((got - want).abs() / want.abs().clamp(min=1)).max())
        assert error <= tolerance, f"{label}: relative error {error:.3g}, limit {tolerance:.3g}"
