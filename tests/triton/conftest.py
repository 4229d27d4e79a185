from importlib.util import find_spec

import pytest

import sdpa
from tests.support.triton.optional import interpreted

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def launches(monkeypatch):
    """Forces the interpreted backend. Gives the (kernel name, grid, options) of each launch."""
    from triton.runtime.jit import JITFunction

    log = []
    with interpreted(), sdpa.backend("triton"), monkeypatch.context() as patches:
        run = JITFunction.run

        def logged(kernel, *arguments, grid, **options):
            log.append((kernel.__name__, grid, options))
            return run(kernel, *arguments, grid=grid, **options)

        patches.setattr(JITFunction, "run", logged)
        yield log


@pytest.fixture
def products(launches, monkeypatch):
    """Makes every tile the smallest. Gives a list that grows with each matrix product."""
    from triton.runtime.interpreter import interpreter_builder

    from sdpa._kernels.configs import SMALLEST

    builder = type(interpreter_builder)
    log, dot = [], builder.create_dot
    monkeypatch.setattr(builder, "create_dot", lambda *args: log.append(1) or dot(*args))
    monkeypatch.setattr("sdpa._kernels.configs.choose", lambda *_: SMALLEST)
    return log
