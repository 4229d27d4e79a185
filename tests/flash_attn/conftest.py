import pytest

import sdpa


@pytest.fixture(autouse=True)
def cpu_backend():
    """No fallback may pass for the kernels."""
    with sdpa.backend("cpu"):
        yield
