"""The host's time for a call of the Triton backend, on a stub driver. It needs no GPU.

A call's time runs from the public function to the driver. It is divided among the kernels that the
call launches, and compared with a launch of a Triton kernel that takes three arguments.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

import sdpa
from bench.measure import take_turns
from bench.stub_driver import Launch, stub_driver, watching
from sdpa.flash_attn import flash_attn_with_kvcache

BOUND = 8.0
_PLAIN = "three arguments"
_CALLS_PER_TURN = 16
_HEADS, _KEY_HEADS, _DIM, _PAGE = 32, 8, 128, 256

Call = Callable[[], object]


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, length: int) -> None:
    places = tl.arange(0, 128)
    tl.store(target + places, tl.load(source + places, places < length), places < length)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float16)


def plain_launch() -> Call:
    source, target = _empty(128), _empty(128)
    return lambda: _copy[(1,)](source, target, 128)


def prefill() -> Call:
    # Short, because the C library is slow to allocate large results and a GPU's allocator is not.
    query, key, value = (
        _empty(1, 24, heads, _DIM).transpose(1, 2) for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS)
    )
    return lambda: sdpa.attention(query, key, value, causal=True)


def masked_decode() -> Call:
    """As in generation, each call has one key more than the last."""
    query, (keys, values) = _empty(1, _HEADS, 1, _DIM), _empty(2, 1, _KEY_HEADS, 4096, _DIM)
    steps = itertools.cycle(
        (keys[:, :, :length], values[:, :, :length], torch.ones(1, 1, 1, length, dtype=torch.bool))
        for length in range(1024, 1024 + _CALLS_PER_TURN)
    )

    def step() -> Tensor:
        key, value, mask = next(steps)
        return sdpa.attention(query, key, value, mask=mask)

    return step


def cached_decode_step() -> Call:
    """With an append, rotary embedding and pages."""
    query, (key, value) = _empty(1, 1, _HEADS, _DIM), _empty(2, 1, 1, _KEY_HEADS, _DIM)
    k_cache, v_cache = _empty(2, 4, _PAGE, _KEY_HEADS, _DIM)
    cos, sin = _empty(2, 4 * _PAGE, _DIM // 2)
    lengths, pages = torch.tensor([1000]).int(), torch.arange(4).int()[None]
    return lambda: flash_attn_with_kvcache(
        query, k_cache, v_cache, key, value, cos, sin, lengths, block_table=pages, causal=True
    )


CALLS = {
    "prefill": prefill,
    "masked decode": masked_decode,
    "cached decode step": cached_decode_step,
}


def kernels_of(call: Call) -> list[str]:
    launches: list[Launch] = []
    with watching(launches.append):
        call()
    return [each.kernel for each in launches]


def fastest_seconds(calls: dict[str, Call], duration: float) -> dict[str, float]:
    """Each call is timed by itself, because a busy machine interrupts most longer stretches."""
    fastest = dict.fromkeys(calls, math.inf)

    def turn(name: str) -> None:
        times = take_turns({name: calls[name]}, rounds=_CALLS_PER_TURN)[name]
        fastest[name] = min(fastest[name], *times)

    take_turns({name: partial(turn, name) for name in calls}, seconds=duration)
    return fastest


def report(seconds: dict[str, float], kernels: dict[str, list[str]]) -> bool:
    """Prints a table, and returns whether every call is within the bound."""
    print(f"{'':20}{'us a call':>10}{'multiple':>10}  kernels")
    multiples = {name: seconds[name] / len(kernels[name]) / seconds[_PLAIN] for name in seconds}
    for name, multiple in multiples.items():
        print(f"{name:20}{seconds[name] * 1e6:10.1f}{multiple:10.1f}  {', '.join(kernels[name])}")
    too_slow = [name for name, multiple in multiples.items() if multiple > BOUND]
    print(f"Above {BOUND:g} for each kernel: {', '.join(too_slow) or 'none'}")
    return not too_slow


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.launch", description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to time in all")
    duration = parser.parse_args().seconds
    triton.knobs.language.default_fp_fusion = False  # Triton 3.9 warns unless this is set.
    with stub_driver():
        calls = {_PLAIN: plain_launch(), **{name: make() for name, make in CALLS.items()}}
        kernels = {name: kernels_of(call) for name, call in calls.items()}
        seconds = fastest_seconds(calls, duration)
    return 0 if report(seconds, kernels) else 1


if __name__ == "__main__":
    sys.exit(main())
