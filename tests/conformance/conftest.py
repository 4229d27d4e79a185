import math
import zlib
from collections import defaultdict

import pytest

from tests.support.conformance.backend import Backend
from tests.support.conformance.backends import BACKENDS


@pytest.fixture(params=[pytest.param(b, id=b.label, marks=b.marks) for b in BACKENDS])
def backend(request):
    """Run the test once on each backend, forced, so that no fallback can pass for it."""
    with request.param.forced():
        yield request.param


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    """Drops the cases that a backend cannot have, and marks those beyond its share slow."""
    cases, dropped = defaultdict(list), set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        backend = parameters.get("backend")
        if not isinstance(backend, Backend):
            continue
        if backend.device == "cuda":
            item.add_marker(pytest.mark.gpu)
        lacks_gpu = backend.device != "cuda" and item.get_closest_marker("gpu")
        lacks_dtype = parameters.get("dtype", backend.dtypes[0]) not in backend.dtypes
        is_left_out = backend.name not in getattr(item.module, "BACKEND_NAMES", [backend.name])
        if lacks_gpu or lacks_dtype or is_left_out:
            dropped.add(item)
        else:
            cases[item.function, backend.label, backend.share].append(item)
    items[:] = [item for item in items if item not in dropped]

    for (_, _, share), of_one_test in cases.items():
        of_one_test.sort(key=lambda item: zlib.crc32(item.name.encode()))  # A fixed shuffle.
        for item in of_one_test[math.ceil(share * len(of_one_test)) :]:
            item.add_marker(pytest.mark.slow)
