"""The backends that the conformance suite runs on. A new backend is one more `Backend` here."""

from functools import partial

import pytest

from tests import machine
from tests.conformance.backend import Backend

BACKENDS = [
    *(
        Backend(f"cpu-{isa}", "cpu", complete=True, setup=partial(machine.cpu_isa, isa))
        for isa in machine.cpu_isas()
    ),
    Backend("reference", "reference", complete=True, marks=(pytest.mark.slow,)),
]
