"""The AMX and AVX512-BF16 kernels on any CPU, through models of their instructions."""

import re

import pytest

from gen.files import Source
from gen.ninja import Build
from gen.variants.cpu import AMX
from gen.variants.dtypes import BFLOAT16
from tests.support import machine
from tests.support.cpu_driver import builds
from tests.support.cpu_driver.builds import MODELS, Driver, build_program, need, on_x86, output_of

# With the real instructions at hand, the conformance suite runs the same kernels on them.
slow_with_amx = pytest.mark.slow if "amx" in machine.cpu_isas() else lambda test: test


@pytest.fixture(scope="module")
def driver():
    return Driver("models", MODELS, (BFLOAT16,), flags=("-Og",)).build()


@slow_with_amx
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_kernels_on_the_model(driver, model):
    driver.check(model.name, problems=200, most_work=2e7)


@slow_with_amx
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
@pytest.mark.parametrize("value_mean", [8, 64])
@pytest.mark.parametrize(("window_left", "dropout_p"), [(200, 0), (3, 0), (200, 0.01), (3, 0.3)])
def test_values_with_a_mean(driver, model, value_mean, window_left, dropout_p):
    printed = output_of(driver.folder / "driver", model.name, value_mean, window_left, dropout_p)
    factors = dict(zip(("out", "dQ", "dK", "dV"), map(float, printed.split()), strict=True))
    assert all(factor < 3 for factor in factors.values()), factors


@pytest.fixture(scope="module")
def instructions():
    return build_program("instructions")


def test_models_round_multiply_and_fault_as_the_manual_says(instructions):
    assert output_of(instructions, "manual") == "agrees\n"


def test_vector_models_match_this_cpu_bit_for_bit(instructions):
    if "avx512bf16" not in machine.cpu_isas():
        pytest.skip("this CPU lacks AVX512-BF16")
    assert output_of(instructions, "hardware") == "agrees\n"


@on_x86
def test_amx_assembly_encodes_what_the_intrinsics_do():
    need("objdump", "binutils")
    build = Build(builds.FOLDER / "amx_encodings")
    (code,) = build.compile([Source(builds.HERE / "amx_encodings.cpp", AMX.flags)], builds.FLAGS)
    build.run()
    listing = output_of("objdump", "--disassemble", "--wide", code)
    # Each function's name, and the bytes and text of its AMX instruction.
    found = dict(re.findall(r"<(\w+)>:\n(?:.+\n)*?.*?:\t(.*\t(?:ldtile|tile|tdp).*)", listing))
    for name in ("configure", "release", "zero", "load", "store", "multiply_add"):
        assert found[f"ours_{name}"] == found[f"theirs_{name}"]
