"""8-bit keys and values, beside what they stand for."""

import pytest
import torch

import sdpa

BYTES = (torch.int8, torch.float8_e4m3fn)
each_byte = pytest.mark.parametrize("byte", BYTES, ids=["int8", "float8"])


def widened(values, scales):
    return values.double() * scales.double()[..., None]


def uneven(tensor):
    """Each row at a size of its own, so that a scale taken from another row shows."""
    return tensor * (torch.rand(*tensor.shape[:-1], 1) * 1.5 + 0.2).to(tensor.dtype)


def quantized_with_holes(tensor, byte):
    """Rows of NaN become the worst that an unused slot may hold."""
    values, scales = sdpa.quantize(tensor, byte)
    values.view(torch.uint8)[scales.isnan()] = 0xFF
    return values, scales


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)
