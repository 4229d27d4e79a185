import pytest

pytest.register_assert_rewrite("tests.conformance.checks")

from tests.conformance.backends import BACKENDS  # noqa: E402


@pytest.fixture(params=[pytest.param(b, id=b.label, marks=b.marks) for b in BACKENDS])
def backend(request):
    """Run the test once on each backend, forced, so that no fallback can pass for it."""
    with request.param.forced():
        yield request.param
