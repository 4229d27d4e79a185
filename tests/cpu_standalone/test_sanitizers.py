"""The kernel core under ASan, UBSan and TSan, on exactly sized buffers."""

import pytest

from gen.variants.cpu import AVX2, ISAS
from gen.variants.dtypes import BFLOAT16, FLOAT32
from tests.support import machine
from tests.support.cpu_driver.builds import MODELS, PORTABLE, Driver

pytestmark = pytest.mark.slow

QUICKLY = ("-Og", "-g1")
MEMORY = (*QUICKLY, "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


@pytest.mark.parametrize("target", [isa for isa in ISAS if not isa.base], ids=lambda isa: isa.name)
def test_memory_and_undefined_behaviour(target):
    if target.name not in machine.cpu_isas():
        pytest.skip(f"this CPU lacks {target.name}")
    native = (isa for isa in ISAS if isa.name in machine.cpu_isas())
    isas = tuple(isa for isa in native if target in (isa, isa.base))
    driver = Driver(f"asan_{target.name}", isas, flags=MEMORY).build()
    for isa in isas:
        driver.check(isa.name, problems=600)
    driver.fuzz(target.name, trials=1000)


def test_memory_and_undefined_behaviour_on_the_models():
    driver = Driver("asan_models", MODELS, (BFLOAT16,), flags=MEMORY).build()
    for model in MODELS:
        driver.check(model.name, problems=300, most_work=2e7)


def test_races():
    """Threads share work alike on every instruction set, so one will do."""
    isa = AVX2 if AVX2.name in machine.cpu_isas() else PORTABLE
    driver = Driver("tsan", (isa,), (FLOAT32,), flags=(*QUICKLY, "-fsanitize=thread")).build()
    assert driver.check(isa.name, problems=400, most_work=2e8) == 64
