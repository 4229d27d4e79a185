import math
import zlib
from collections import defaultdict

import pytest

pytest.register_assert_rewrite("tests.conformance.checks", "tests.conformance.sequences")

from tests.conformance.backend import Backend  # noqa: E402
from tests.conformance.backends import BACKENDS  # noqa: E402


@pytest.fixture(params=[pytest.param(b, id=b.label, marks=b.marks) for b in BACKENDS])
def backend(request):
    """Run the test once on each backend, forced, so that no fallback can pass for it."""
    with request.param.forced():
        yield request.param


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    """Drops cases in a dtype that their backend lacks, and marks those beyond its share slow."""
    cases, dropped = defaultdict(list), set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        backend = parameters.get("backend")
        if not isinstance(backend, Backend):
            continue
        if parameters.get("dtype", backend.dtypes[0]) in backend.dtypes:
            cases[item.function, backend.label, backend.share].append(item)
        else:
            dropped.add(item)
    items[:] = [item for item in items if item not in dropped]

    for (_, _, share), of_one_test in cases.items():
        of_one_test.sort(key=lambda item: zlib.crc32(item.name.encode()))  # A fixed shuffle.
        for item in of_one_test[math.ceil(share * len(of_one_test)) :]:
            item.add_marker(pytest.mark.slow)
