"""The kernel core on CPUs and compilers other than this machine's."""

from dataclasses import replace

import pytest

from gen.variants.dtypes import DTYPES, FLOAT16
from tests.support.cpu_driver.builds import Driver, need, on_x86

pytestmark = pytest.mark.slow


def test_aarch64_under_qemu():
    need("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    need("qemu-aarch64", "qemu-user")
    driver = Driver(
        "aarch64",
        compiler="aarch64-linux-gnu-g++",
        machine="aarch64",
        link_flags=("-static",),
        launcher=("qemu-aarch64", "-cpu", "cortex-a53"),  # ARMv8.0, with no extensions.
    ).build()
    assert driver.supported_isas() == ["neon", "portable"]
    driver.check("neon", problems=300, most_work=1e7)
    driver.fuzz("neon", trials=200)
    driver.check("portable", problems=100, most_work=1e7)


@pytest.fixture(scope="module")
def x86_driver():
    need("qemu-x86_64", "qemu-user")
    return Driver("x86_64").build()


@on_x86
@pytest.mark.parametrize(
    ("cpu", "isas"),
    [("qemu64", ["portable"]), ("IvyBridge", ["portable"]), ("Haswell", ["avx2", "portable"])],
)
def test_older_x86_meets_no_wider_instruction(x86_driver, cpu, isas):
    """All instruction sets are linked in, the widest first."""
    # qemu 7.2 lets flush-to-zero act on VCVTPS2PH's results, which real CPUs do not.
    dtypes = tuple(dtype for dtype in DTYPES if dtype is not FLOAT16 or "avx2" not in isas)
    driver = replace(x86_driver, dtypes=dtypes, launcher=("qemu-x86_64", "-cpu", cpu))
    assert driver.supported_isas() == isas
    driver.check(isas[0], problems=150, most_work=1e7)


def test_clang():
    need("clang++", "clang")
    driver = Driver("clang", compiler="clang++").build()
    assert "portable" in driver.supported_isas()
    for isa in driver.supported_isas():
        driver.check(isa, problems=300)
        driver.fuzz(isa, trials=300)
