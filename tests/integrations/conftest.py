from unittest import mock

import pytest
import torch
from transformers import AttentionInterface

import sdpa
from sdpa.integrations.transformers import register


@pytest.fixture(autouse=True)
def fused_attention_on_our_kernels():
    register()
    with sdpa.backend("cpu"):
        yield


@pytest.fixture
def as_default():
    """Yields what switches ours on. PyTorch's function then fails."""
    with (
        mock.patch.dict(AttentionInterface._global_mapping),
        mock.patch.object(
            torch.nn.functional,
            "scaled_dot_product_attention",
            wraps=torch.nn.functional.scaled_dot_product_attention,
        ) as stock,
    ):

        def switch():
            register(as_default=True)
            stock.side_effect = AssertionError("PyTorch's function ran")

        yield switch
