"""What other tests may import whether or not Triton is installed."""

from importlib.util import find_spec

import pytest

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


def interpreted(*arguments, **options):
    from tests.support.triton import interpreter

    return interpreter.interpreted(*arguments, **options)
