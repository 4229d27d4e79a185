"""A test with the parameter `ranks` runs on every rank of a pool of that size, and not here."""

import inspect

import pytest

from tests.support.distributed.pool import Pool

_pools = {}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    size = pyfuncitem.funcargs.get("ranks")
    if size is None:
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    if size not in _pools:
        _pools[size] = Pool(size)
    try:
        _pools[size].run(pyfuncitem.function, {name: pyfuncitem.funcargs[name] for name in names})
    except BaseException:
        _pools.pop(size).close()  # Its other ranks may be waiting for the one that failed.
        raise
    return True


def pytest_sessionfinish():
    while _pools:
        _pools.popitem()[1].close()
