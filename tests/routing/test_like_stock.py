"""A program that works on stock PyTorch works under `activate()`, and gives the same results."""

import warnings
from contextlib import nullcontext
from unittest import mock

import pytest

import sdpa
from sdpa._backends.cpu import CPU
from tests.support.compare import assert_close
from tests.support.random_programs import Program

PROGRAMS_PER_PART = 250


def works_on_stock_and_agrees(program):
    try:
        wants = program.run(nullcontext)
    except (RuntimeError, IndexError, TypeError, AssertionError):
        return False
    results = program.run(sdpa.activate)
    assert len(results) == len(wants)
    for index, (got, want) in enumerate(zip(results, wants, strict=True)):
        assert (got.shape, got.dtype, got.requires_grad) == (
            want.shape,
            want.dtype,
            want.requires_grad,
        )
        # Both sides round, so each may be one tolerance from the truth.
        assert_close((got.double() + want.double()) / 2, want, program.precision, f"result {index}")
    return True


@pytest.mark.parametrize(
    "part", [*range(8), *[pytest.param(part, marks=pytest.mark.slow) for part in range(8, 80)]]
)
def test_random_programs(part):
    compared = 0
    spy = mock.patch.object(CPU, "run", wraps=CPU.run)
    with spy as kernel, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in range(part * PROGRAMS_PER_PART, (part + 1) * PROGRAMS_PER_PART):
            program = Program(seed)
            try:
                compared += works_on_stock_and_agrees(program)
            except Exception as error:
                raise AssertionError(f"{program}") from error
    assert compared > PROGRAMS_PER_PART / 2 and kernel.call_count > PROGRAMS_PER_PART / 4
