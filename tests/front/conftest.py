import pytest

import sdpa


@pytest.fixture
def on_cpu():
    with sdpa.backend("cpu"):
        yield
