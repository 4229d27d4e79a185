"""A rank that dies or stalls."""

import os
import pickle
import signal
import time
from contextlib import closing, suppress
from datetime import timedelta

import pytest
import torch.distributed as dist

from sdpa import distributed
from sdpa._backends.cpu import CPU
from sdpa.distributed import PeerLostError, PeerTimeoutError, ring_attention
from sdpa.distributed._communication.channel import Channel
from sdpa.distributed._communication.errors import is_about_a_peer
from tests.support.compare import leaf, randn
from tests.support.distributed.checks import FORMS, HEADS, ended_transfers
from tests.support.distributed.pool import Pool
from tests.support.inputs import qkv

TIMEOUT = 4  # seconds
FAULTY = 1
SIGNALS = {PeerLostError: signal.SIGKILL, PeerTimeoutError: signal.SIGSTOP}

CALLS = {
    **{
        form: lambda group, form=form: getattr(distributed, form)(
            *qkv(4, 4, heads=HEADS), group=group
        )
        for form in FORMS
    },
    "sharded_decode": lambda group: distributed.sharded_decode(*qkv(1, 4), group=group),
    "fused_matmul": lambda group: distributed.fused_all_gather_matmul(*randn(2, 2, 2), group=group),
}


def impatient_groups(count):
    """Made patiently: on a loaded machine, connecting can outlast the timeout under test."""
    groups = [dist.new_group() for _ in range(count)]
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT), group)
    dist.barrier()
    return groups


def failure_of(call):
    """The error, and the seconds that it took. An end hook must get it too."""
    started = time.monotonic()
    with ended_transfers() as events, pytest.raises(dist.DistError) as caught:
        call()
    assert any(event.error is caught.value for event in events)
    assert isinstance(caught.value.__cause__, RuntimeError)
    return caught.value, time.monotonic() - started


def fail_before(calls, signal_number):
    groups = impatient_groups(len(calls))
    if dist.get_rank() == FAULTY:
        time.sleep(0.5)  # The others leave the barrier.
        os.kill(os.getpid(), signal_number)
    return [
        failure_of(lambda call=call, group=group: CALLS[call](group))
        for call, group in zip(calls, groups, strict=True)
    ]


def fail_in_backward(signal_number):
    """The faulty rank has started the transfers of step 1, and never starts those of step 2."""
    (group,) = impatient_groups(1)
    out = ring_attention(*map(leaf, qkv(4, 4)), group=group)

    def fail(*_):
        time.sleep(1)  # Step 1 arrives.
        os.kill(os.getpid(), signal_number)

    if dist.get_rank() == FAULTY:
        CPU.backward = fail
    return failure_of(out.sum().backward)


def assert_named(failure, kind, operation, step):
    error, seconds = failure
    assert type(error) is kind
    assert (error.operation, error.step, error.peer) == (operation, step, FAULTY)
    assert all(words in str(error) for words in (operation, f"step {step}", f"rank {FAULTY}"))
    # Some slack is for a loaded machine, but less than a second timeout.
    assert seconds < TIMEOUT if kind is PeerLostError else 0.9 * TIMEOUT < seconds < 1.9 * TIMEOUT


@pytest.mark.parametrize("size", [2, 4])
def test_a_killed_rank_is_named_by_every_operation(size):
    with closing(Pool(size)) as pool:
        arguments = {"calls": list(CALLS), "signal_number": signal.SIGKILL}
        results = pool.run(fail_before, arguments, absent=[FAULTY])
    operations = ["ring_attention_forward", "all_gather_attention_forward", "all_to_all"]
    operations += ["sharded_decode", "all_gather_matmul"]
    assert len(results) == size - 1
    for failures in results.values():
        for failure, operation in zip(failures, operations, strict=True):
            assert_named(failure, PeerLostError, operation, 0)


def test_a_stalled_rank_is_named_by_every_other():
    with closing(Pool(4)) as pool:
        arguments = {"calls": ["ring_attention"], "signal_number": signal.SIGSTOP}
        results = pool.run(fail_before, arguments, absent=[FAULTY])
    assert len(results) == 3
    for (failure,) in results.values():
        assert_named(failure, PeerTimeoutError, "ring_attention_forward", 0)


@pytest.mark.parametrize("kind", SIGNALS)
@pytest.mark.parametrize("size", [3, 4])
def test_a_rank_that_fails_part_way_round_the_ring(kind, size):
    with closing(Pool(size)) as pool:
        results = pool.run(fail_in_backward, {"signal_number": SIGNALS[kind]}, absent=[FAULTY])
    for rank in (0, 2):
        assert_named(results[rank], kind, "ring_attention_backward", 2)
    if size == 4:  # The rank opposite sees only that its neighbours stop.
        error, seconds = results[3]
        assert type(error) in SIGNALS and error.peer in (0, 2) and seconds < 1.9 * TIMEOUT


def wait_for_ever_later_ranks():
    (group,) = impatient_groups(1)
    if dist.get_rank() > 0:
        time.sleep(0.9 * TIMEOUT * dist.get_rank())
        channel = Channel("late", group.group_name)
        with suppress(dist.DistError), channel.exchanging([(0, randn(1))], []):
            return None

    def wait_for_all():
        with Channel("late", group.group_name).exchanging([], [(n, randn(1)) for n in (1, 2, 3)]):
            pass

    return failure_of(wait_for_all) if dist.get_rank() == 0 else None


def test_a_step_has_one_timeout_for_all_its_peers():
    with closing(Pool(4)) as pool:
        error, seconds = pool.run(wait_for_ever_later_ranks, {}, absent=[1, 2, 3])[0]
    assert type(error) is PeerTimeoutError and seconds < 1.7 * TIMEOUT


@pytest.mark.parametrize(
    ("error", "is_a_peers"),
    [
        (dist.DistBackendError("ncclRemoteError: a remote process exiting prematurely"), True),
        (dist.DistBackendError("Watchdog caught collective operation timeout"), True),
        (dist.DistBackendError("ncclInvalidUsage: Duplicate GPU detected"), False),
        (RuntimeError("Invalid scalar type"), False),
    ],
)
def test_a_backends_own_faults_are_not_blamed_on_a_peer(error, is_a_peers):
    assert is_about_a_peer(error) == is_a_peers


def fail_within_a_collective():
    os.environ["SDPA_ROLL_CALL"] = "0"
    return fail_before(["all_gather_attention"], signal.SIGKILL)


def test_a_collective_names_its_step_but_no_peer():
    with closing(Pool(2)) as pool:
        ((error, _),) = pool.run(fail_within_a_collective, {}, absent=[FAULTY])[0]
    assert type(error) is PeerLostError and (error.step, error.peer) == (1, None)


def test_the_kinds_of_error_can_be_told_apart():
    assert issubclass(PeerLostError, dist.DistNetworkError)
    assert not issubclass(PeerTimeoutError, dist.DistNetworkError)
    for kind in (PeerLostError, PeerTimeoutError, distributed.RankMismatchError):
        assert issubclass(kind, dist.DistError) and issubclass(kind, RuntimeError)
        assert type(pickle.loads(pickle.dumps(kind("message")))) is kind
