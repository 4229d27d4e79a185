"""A dtype that a switch has no code for is never read as another."""

import subprocess

import pytest

from tests.support.cpu_driver.builds import build_program

# Each element's size, by the dtype's number. The last number is one past the enumerators.
SIZES = {
    "bytes": (1, 2, 2, 4, 8, 1, 1, None),
    "float": (None, 2, 2, 4, None, None, None, None),
    "double": (None, None, None, None, 8, None, None, None),
    "mask": (1, 2, 2, 4, None, None, None, None),
}


@pytest.mark.parametrize("switch", SIZES)
def test_a_switch_finds_the_element_or_aborts(switch):
    program = build_program("any_dtype")
    for number, size in enumerate(SIZES[switch]):
        done = subprocess.run([program, switch, str(number)], capture_output=True, text=True)
        if size is None:
            assert done.returncode != 0 and f"no code for dtype {number}" in done.stderr
        else:
            assert (done.returncode, done.stdout) == (0, f"{size}\n")
