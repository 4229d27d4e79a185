"""Cached outputs: reused when dropped, never overwritten when held, and safe beside autograd."""

import gc
import random
import weakref

import pytest
import torch

import sdpa
from sdpa._graphs.function import SLOTS
from tests.support.graphs.calls import counts, double, replaying


def full(value, device, size=4):
    return torch.full((size,), float(value), device=device)


def test_replays_return_the_same_tensor_object(device):
    step = replaying(double, full(0, device))
    first = weakref.ref(step(full(1, device)))
    version = first()._version
    out = step(full(2, device))
    assert out is first() and out.tolist() == [4] * 4
    assert out._version > version


def test_the_recording_run_caches_nothing(device):
    step = sdpa.graphed(double)
    step(full(0, device))
    recorded = step(full(1, device))
    assert step(full(2, device)).tolist() == [4] * 4  # So it takes up no slot.
    assert counts(step) == (1, 2, 0) and recorded.tolist() == [2] * 4
    alive = weakref.ref(recorded), weakref.ref(recorded.untyped_storage())
    del recorded
    assert [ref() for ref in alive] == [None, None]


def test_later_recordings_reclaim_an_earlier_ones_memory(device):
    x = full(1, device)
    step = sdpa.graphed(lambda x, scale: x * scale)
    addresses = [[step(x, scale).data_ptr() for _ in range(3)][-1] for scale in range(5)]
    assert len(set(addresses)) == 1


# How to hold an output, and how to read it back.
HOLDS = {
    "itself": (lambda out: out, lambda held: held),
    "view": (lambda out: out[1:], lambda held: held),
    "detached": (lambda out: out.detach(), lambda held: held),
    "data": (lambda out: out.data, lambda held: held),
    "other dtype": (lambda out: out.view(torch.int32), lambda held: held.view(torch.float32)),
    "storage": (
        lambda out: out.untyped_storage(),
        lambda held: torch.empty(0, device=held.device).set_(held),
    ),
    "capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_held_output_is_never_overwritten(device, hold, mode):
    keep, read = HOLDS[hold]
    with mode():
        step = replaying(double, full(0, device))
        held = keep(step(full(1, device)))
        for n in range(2, 6):
            assert step(full(n, device)).tolist() == [2 * n] * 4
        assert (read(held) == 2).all()
    assert counts(step) == (4, 3, 0)


def test_an_output_saved_for_backward_is_never_overwritten(device):
    step, weight = replaying(double, full(0, device)), full(1, device).requires_grad_()
    sum((step(full(n, device)) * weight).sum() for n in range(10)).backward()
    assert weight.grad.tolist() == [90] * 4


def test_another_keys_graph_spares_a_held_output(device):
    x = full(1, device)
    step = sdpa.graphed(lambda x, scale: x * scale)
    for scale in (2, 2, 3, 3):
        step(x, scale)
    held = step(x, 2)
    assert [step(x, 3)[0].item() for _ in range(3)] == [3, 3, 3]
    assert held.tolist() == [2] * 4


def test_calls_run_eagerly_until_a_slot_is_free(device):
    step = replaying(double, full(0, device))
    kept = [step(full(n, device)) for n in range(20)]
    assert [out[0].item() for out in kept] == list(range(0, 40, 2))
    hits, misses, eager = counts(step)
    assert (hits, misses) == (SLOTS, 1 + SLOTS) and eager > 0
    kept.clear()
    step(full(0, device))
    assert counts(step) == (hits + 1, misses, eager)


def test_a_steady_loop_records_nothing_again(device):
    step, x = sdpa.graphed(lambda x: x + 1), full(0, device)
    for _ in range(50):
        x = step(x)
    assert x.tolist() == [50] * 4
    assert counts(step) == (47, 3, 0)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_keys_evictions_and_holds_keeps_every_result(device, seed):
    def fn(x, scale):
        return (x * scale).neg(), x + scale

    step, choose, held = sdpa.graphed(fn, max_graphs=3), random.Random(seed), []
    for n in range(200):
        args = full(n, device), choose.choice([1, 1, 1, 2, 2, 3, 4])
        which = choose.randrange(2)
        held.append((step(*args)[which][1:], fn(*args)[which][1:]))
        assert all(torch.equal(got, want) for got, want in held)
        held = [pair for pair in held if choose.random() < 0.7]
    assert counts(step)[0] > 50


def test_a_held_output_outlives_its_function(device):
    step = replaying(double, full(0, device, 1024))
    view = step(full(1, device, 1024))[1:]
    del step
    gc.collect()
    torch.cuda.empty_cache()
    litter = [full(7, device, 1024) for _ in range(20)]
    assert (view == 2).all() and view.data_ptr() - 4 not in [t.data_ptr() for t in litter]


def test_a_pool_is_freed_with_its_last_graph_and_output(cpu_recorder):
    step = replaying(double, torch.ones(4))
    view = step(torch.ones(4))[1:]
    step.cache_clear()
    assert len(cpu_recorder.pools) == 1
    del view
    assert not cpu_recorder.pools


def test_outputs_alias_each_other_in_every_run(device):
    step = sdpa.graphed(lambda x: ((y := x * 2), y[2:]))
    for _ in range(5):
        whole, tail = step(full(1, device))
        tail.zero_()
        assert whole.tolist() == [2, 2, 0, 0]
    assert counts(step) == (2, 3, 0)


def test_a_returned_input_keeps_its_values(device):
    step = sdpa.graphed(lambda x: x[1:])
    kept = [step(full(n, device)) for n in range(6)]
    assert [out[0].item() for out in kept] == list(range(6))


def test_a_returned_cache_or_constant_is_itself_and_takes_no_slot(device):
    cache, constant = full(0, device), full(5, device)
    step = sdpa.graphed(lambda cache: (cache.add_(1), constant, cache[1:]), static=["cache"])
    for same_cache, same_constant, view in [step(cache) for _ in range(10)]:
        assert same_cache is cache and same_constant is constant and view.tolist() == [10] * 3
    assert counts(step) == (8, 2, 0)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda out: out.unsqueeze_(0),
        lambda out: out.resize_(2),
        lambda out: out.set_(torch.zeros_like(out)),
        lambda out: out.requires_grad_().sum().backward(),
        lambda out: out.add_(torch.ones_like(out).requires_grad_()),
        lambda out: out.add_(torch.ones_like(out).requires_grad_()).relu_(),
        lambda out: setattr(out, "note", 1),
    ],
    ids=["reshaped", "resized", "moved", "leaf", "history", "saves itself", "attribute"],
)
def test_what_a_caller_did_to_an_output_does_not_come_back(device, tamper):
    step = replaying(double, full(0, device))
    for n in range(20):
        out = step(full(n, device))
        assert out.tolist() == [2 * n] * 4
        assert not (out.requires_grad or hasattr(out, "note")) and out.grad is None
        tamper(out)
        del out
    assert counts(step) == (20, 2, 0)


def test_an_output_moved_to_the_callers_memory_spares_its_views(device):
    step = replaying(double, full(0, device))
    out = step(full(1, device))
    alias = out.detach()
    out.set_(full(9, device))
    del out
    step(full(2, device))
    assert alias.tolist() == [2] * 4


@pytest.mark.parametrize("stays_leaf", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autocast_never_serves_a_stale_cast_of_an_output(device, mode, stays_leaf):
    step, ones = sdpa.graphed(double), torch.ones(4, 1, device=device)
    with torch.autocast(device, torch.bfloat16), mode():
        for n in range(6):
            out = step(full(n, device)).requires_grad_()  # Autocast caches casts of such leaves.
            assert (out @ ones).item() == 8 * n
            out.requires_grad_(stays_leaf)
            del out
    assert counts(step)[0] >= 2


def test_a_graph_neither_reads_nor_fills_the_cast_cache(device):
    weight, x = torch.ones(4, 1, device=device, requires_grad=True), full(1, device)
    step = sdpa.graphed(lambda x: x @ weight)
    for n in range(1, 4):
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            weight.fill_(n)
            assert (x @ weight).item() == 4 * n
            assert [step(x).item() for _ in range(3)] == [4 * n] * 3
            assert torch.is_autocast_cache_enabled()
    assert counts(step) == (7, 2, 0)


def accumulate_through(backward, device, steps):
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    Identity.backward = staticmethod(lambda ctx, grad: backward(grad))
    leaves = [full(0, device).requires_grad_() for _ in range(steps)]
    for rounds in (1, 2):
        for n, leaf in enumerate(leaves):
            Identity.apply(leaf).backward(full(n, device))
        assert [leaf.grad[0].item() for leaf in leaves] == [2 * n * rounds for n in range(steps)]
    return leaves


def test_autograd_never_takes_a_static_buffer_as_grad(device):
    step = sdpa.graphed(double)
    leaves = accumulate_through(step, device, 6)
    assert counts(step) == (10, 2, 0)  # No gradient sits in a slot.
    with torch.no_grad():
        assert step(full(0, device)).data_ptr() not in [leaf.grad.data_ptr() for leaf in leaves]


def test_a_detached_output_that_becomes_grad_is_held(device):
    step = sdpa.graphed(double)
    accumulate_through(lambda grad: step(grad).detach(), device, 6)
    assert counts(step)[0] > 0


def logarithm(x):
    safe = x + 1
    return {"safe": safe, "log": x.log()[1:]}


def test_anomaly_mode_says_where_a_nan_output_was_made(device):
    with torch.autograd.set_detect_anomaly(True):
        step = replaying(logarithm, full(1, device))
        with pytest.raises(RuntimeError, match=r"output\['log'\] holds NaN.*aten\.log") as error:
            step(full(-1, device))
        assert "in logarithm\n    return {" in str(error.value)
        assert "safe = x + 1" not in str(error.value)
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        assert step(full(-1, device))["log"].isnan().all()


def test_anomaly_mode_says_where_held_outputs_were_made(device):
    with torch.autograd.set_detect_anomaly(True):
        step = sdpa.graphed(logarithm)
        with pytest.warns(RuntimeWarning, match=r"(?s)still held.*safe = x \+ 1") as caught:
            kept = [step(full(n, device)) for n in range(2 + 2 * SLOTS)]
    assert caught[0].filename == __file__ and len(kept) == sum(counts(step))
