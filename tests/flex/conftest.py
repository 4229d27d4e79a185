import pytest
import torch

import sdpa


@pytest.fixture(autouse=True, scope="package")
def private_cache(tmp_path_factory):
    """The caches' keys leave out our tracer and derivatives, so an old entry could hide a fault."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    sdpa.deactivate()
