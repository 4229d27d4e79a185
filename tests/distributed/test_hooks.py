"""Hooks see every transfer, and cannot harm a step."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch.distributed as dist

from sdpa.distributed import (
    all_gather_attention,
    register_collective_end_hook,
    register_collective_start_hook,
    register_process_group_hook,
    ring_attention,
)
from sdpa.distributed._communication import hooks
from sdpa.distributed._communication.courier import Courier
from tests.support.compare import leaf
from tests.support.distributed.checks import assert_like_one_process, ended_transfers, on_ranks
from tests.support.distributed.pool import PATIENCE
from tests.support.inputs import qkv


@on_ranks(3)
def test_each_start_has_an_end_and_both_run_on_another_thread(ranks):
    starts, threads, inputs = [], set(), [leaf(tensor) for tensor in qkv(4, 4)]
    with (
        register_collective_start_hook(starts.append),
        register_collective_start_hook(lambda _: threads.add(threading.get_ident())),
        register_collective_end_hook(lambda _: threads.add(threading.get_ident())),
        ended_transfers() as ends,
    ):
        all_gather_attention(*inputs).sum().backward()
    assert threads and threading.get_ident() not in threads
    assert all(end.duration > 0 and end.error is None for end in ends)
    assert starts == [replace(end, duration=None) for end in ends]
    size = inputs[1].nbytes
    assert [(e.operation.split("_")[-1], e.step, e.kind, e.bytes) for e in ends if e.step] == [
        ("forward", 1, "all_gather", size),
        ("forward", 2, "all_gather", size),
        ("backward", 1, "all_gather", size),
        ("backward", 2, "all_gather", size),
        ("backward", 3, "reduce_scatter", ranks * size),
        ("backward", 4, "reduce_scatter", ranks * size),
    ]
    assert {end.peer for end in ends if not end.step} == set(range(ranks)) - {dist.get_rank()}

    seen = len(starts)
    with ended_transfers():
        all_gather_attention(*inputs)
    assert len(starts) == seen, "a removed hook was called"


@on_ranks(2)
def test_a_step_finishes_while_a_hook_is_stuck(ranks):
    released, returned = threading.Event(), []

    def stuck(_):
        returned.append(released.wait(PATIENCE))

    with register_collective_start_hook(stuck), register_process_group_hook(stuck):
        assert_like_one_process(ring_attention, qkv(8, 8))
    assert not returned
    released.set()
    assert hooks.courier.drain(PATIENCE) and returned


@on_ranks(2)
def test_a_raising_hook_breaks_neither_the_step_nor_other_hooks(ranks):
    def raising(_):
        raise SystemExit

    with register_collective_end_hook(raising), ended_transfers() as events:
        assert_like_one_process(ring_attention, qkv(8, 8))
    assert events[-1].operation == "ring_attention_backward"


@on_ranks(2)
def test_the_group_hook_sees_each_group_once(ranks):
    seen, other = [], dist.new_group()
    with ended_transfers(), register_process_group_hook(seen.append):
        for group in (other, None, other, None):
            ring_attention(*qkv(4, 4), group=group)
    assert seen == [other, dist.group.WORLD]


def test_a_backlog_is_bounded_and_failures_are_logged(caplog):
    courier, seen = Courier(capacity=3), []
    courier.post(lambda _: 1 / 0, None)
    for number in range(10):
        courier.post(seen.append, number)
    courier.start()
    assert courier.drain(PATIENCE) and seen == [0, 1]
    assert caplog.text.count("dropping events") == 1 and "ZeroDivisionError" in caplog.text


EXITING = """
import sys, threading, time, torch
from sdpa.distributed._communication import hooks

big, small = torch.rand(1500, 1500), torch.rand(64, 64)
def endless(_):
    while True:
        small @ small
work = {
    "busy": lambda _: [big @ big for _ in range(50)],
    "endless": endless,
    "napping": lambda _: [(time.sleep(0.05), small @ small) for _ in range(1000)],
    "stuck": lambda _: threading.Event().wait(),
}
hooks.register_collective_end_hook(lambda event: print(event, flush=True))
hooks.register_collective_end_hook(work[sys.argv[1]])
for event in range(100):
    hooks.announce(hooks.end_hooks, event)
"""


@pytest.mark.parametrize("hook", ["busy", "endless", "napping", "stuck"])
def test_no_hook_spoils_the_exit(hook, request):
    command = [sys.executable, "-c", EXITING, hook]
    done = subprocess.run(
        command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.startswith("0\n")
