"""The planners give every thread an even share, by balance.cpp's simulated clocks."""

import random

import pytest

from gen.files import Source
from tests.support.cpu_driver.builds import CSRC, build_program, output_of

_random = random.Random(0)
RAGGED = [int(2 ** _random.uniform(4, 12.5)) for _ in range(24)]

# Heads, key heads, window, and each sequence's length.
WORKLOADS = {
    "one_head": (1, 1, "full", [16_384]),
    "one_causal_head": (1, 1, "causal", [16_384]),
    "grouped_causal": (32, 8, "causal", [2048]),
    "ragged": (4, 4, "full", RAGGED),
    "ragged_causal": (4, 2, "causal", RAGGED),
    "one_long_among_short": (2, 2, "causal", [100] * 60 + [8192]),
}


@pytest.fixture(scope="module")
def balance():
    return build_program("balance", Source(CSRC / "cpu" / "schedule.cpp"))


@pytest.mark.parametrize("threads", [2, 3, 8, 24, 64])
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("pass_name", ["forward", "backward", "decode"])
def test_shares_are_even(balance, pass_name, workload, threads):
    *options, lengths = WORKLOADS[workload]
    # Decoding needs longer sequences to be worth 64 threads.
    sizes = [f"1x{8 * n}" if pass_name == "decode" else f"{n}x{n}" for n in lengths]
    over_mean, over_ideal = map(
        float, output_of(balance, pass_name, threads, *options, *sizes).split()
    )
    assert 1 <= over_mean <= (1.05 if threads == 2 else 1.3)
    # Evenness is not bought with extra work, except that backward reloads its rows every round.
    assert over_ideal <= (1.1 if threads == 2 else 3 if pass_name == "backward" else 1.4)
