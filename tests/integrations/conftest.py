import pytest

import sdpa


@pytest.fixture(autouse=True)
def fused_attention_on_our_kernels():
    sdpa.integrations.transformers.register()
    with sdpa.backend("cpu"):
        yield
