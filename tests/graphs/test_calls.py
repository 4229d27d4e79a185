"""Which calls replay, and that each has the result and the effects of an eager call."""

import copy
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import sdpa
from tests.support.graphs.calls import counts, double, replaying

MODES = [nullcontext, torch.no_grad, torch.inference_mode]


def test_cpu_tensors_just_call_the_function():
    step, x = sdpa.graphed(lambda x, anything: x.add_(1)), torch.zeros(3)
    for _ in range(4):
        assert step(x, object()) is x
    assert x.tolist() == [4, 4, 4]
    assert step.cache_info() == (0, 0, 4, 0, 32)


@pytest.mark.parametrize("mode", MODES)
def test_replays_run_no_python_and_follow_their_inputs(device, mode):
    runs = []

    def fn(x, pair, *, scale):
        runs.append(1)
        return {"sum": (x + pair[0]) * scale, "rest": [pair[1].T.cos(), None, 3]}

    step = sdpa.graphed(fn)
    with mode():
        for _ in range(6):
            x, y, z = torch.randn(3, 2, 4, device=device)
            got = step(x, (y, z), scale=2)
            torch.testing.assert_close(got, {"sum": (x + y) * 2, "rest": [z.T.cos(), None, 3]})
            del got
    assert len(runs) == 2
    assert counts(step) == (4, 2, 0)


@pytest.mark.parametrize("mode", MODES)
def test_effects_happen_once_in_warm_up_recording_replay_and_eager_calls(device, mode):
    step = sdpa.graphed(lambda x, total: total.add_(x) * 1, static=["total"])
    with mode():
        one, total = torch.ones(1, device=device), torch.zeros(1, device=device)
        kept = [step(one, total) for _ in range(12)]
    assert torch.cat(kept).tolist() == list(range(1, 13))
    assert counts(step) == (4, 5, 3)


def test_each_part_of_the_key_selects_its_own_graph(device):
    def fn(x, scale):
        return (x @ x.T) / scale

    x = torch.rand(4, 4, device=device)
    calls = [
        (nullcontext, x, 1),
        (nullcontext, x[:2], 1),
        (nullcontext, x.T, 1),
        (nullcontext, x.double(), 1),
        *[(nullcontext, x, scale) for scale in (2, 1.0, True, 0.0, -0.0, float("nan"))],
        (torch.no_grad, x, 1),
        (torch.inference_mode, x, 1),
        (lambda: torch.autocast(device, torch.bfloat16), x, 1),
        (lambda: torch.autocast(device, torch.float16), x, 1),
        (lambda: sdpa.backend("reference"), x, 1),
    ]
    step = sdpa.graphed(fn)
    for _ in range(3):
        for context, *args in calls:
            with context():
                torch.testing.assert_close(step(*args), fn(*args), equal_nan=True)
    assert counts(step) == (len(calls), 2 * len(calls), 0)


def test_keywords_and_positions_share_a_graph(device):
    x = torch.ones(2, device=device)
    step = replaying(double, x)
    step(x=x)
    assert counts(step) == (1, 2, 0)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, -1],
        lambda x: x[1:, ::2].T,
        lambda x: x[:1].expand(5, -1),
        lambda x: x.unfold(1, 3, 1),
        lambda x: x[0, 0],
        lambda x: x[:0],
    ],
    ids=["column", "gaps", "expanded", "overlapping", "scalar", "empty"],
)
def test_the_function_sees_the_callers_strides(device, view):
    step = sdpa.graphed(lambda x: (x + 1, x.stride()))
    for _ in range(5):
        x = view(torch.randn(4, 6, device=device))
        out, strides = step(x)
        assert torch.equal(out, x + 1) and strides == x.stride()
    assert counts(step)[0] > 0


def test_static_arguments_are_keyed_by_address(device):
    step = sdpa.graphed(lambda cache: cache.add_(1).sum(), static="cache")
    both = torch.zeros(2, 3, device=device)
    for row in (0, 1, 0, 1, 0, 1, 0):
        step(both[row])
    assert both[:, 0].tolist() == [4, 3]
    assert counts(step) == (3, 4, 0)


def test_static_objects_are_keyed_by_identity(device):
    step = sdpa.graphed(lambda x, state: x * state.scale, static=["state"])
    x = torch.ones(1, device=device)
    states = [SimpleNamespace(scale=x * n) for n in (2, 3)]
    assert [step(x, state).item() for state in states * 3] == [2, 3] * 3
    assert counts(step) == (2, 4, 0)


def test_a_replay_tells_autograd_that_it_changed_a_static_argument(device):
    cache = torch.ones(3, device=device)
    step = replaying(lambda cache: cache.add_(1), cache, static=["cache"])
    loss = (torch.ones(3, device=device, requires_grad=True) * cache).sum()
    step(cache)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_least_recently_used_key_is_dropped(device):
    step = sdpa.graphed(double, max_graphs=2)
    for size in (1, 1, 2, 2, 1, 3, 1):
        step(torch.ones(size, device=device))
    assert step.cache_info() == (2, 5, 0, 2, 2)
    step(torch.ones(2, device=device))
    assert counts(step) == (2, 6, 0)
    step.cache_clear()
    assert step.cache_info() == (0, 0, 0, 0, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.add_(1),
        lambda y: y[0].mul_(1),
        lambda y: y.data.add_(1),
        lambda y: y.unsqueeze_(0),
    ],
    ids=["basic", "same values", "uncounted", "shape"],
)
def test_changing_another_argument_raises_and_spares_it(device, mode, change):
    step = sdpa.graphed(lambda x, y: x + change(y))
    with mode():
        x, y = torch.ones(2, 3, device=device)
        for _ in range(3):
            with pytest.raises(RuntimeError, match=r"changed y: pass static=\['y'\]"):
                step(x, y)
    assert y.tolist() == [1, 1, 1]


def test_nan_in_an_argument_is_no_change(device):
    x = torch.full((2,), torch.nan, device=device)
    assert replaying(double, x)(x).isnan().all()


def test_an_argument_that_needs_grad_runs_eagerly(device):
    step, x = sdpa.graphed(double), torch.ones(2, device=device, requires_grad=True)
    for _ in range(3):
        step(x).sum().backward()
    assert x.grad.tolist() == [6, 6] and counts(step) == (0, 0, 3)
    with torch.no_grad():
        assert not any(step(x).requires_grad for _ in range(3))
    assert counts(step) == (1, 2, 3)


def test_a_captured_weight_that_needs_grad_runs_eagerly(device):
    weight = torch.ones(1, device=device, requires_grad=True)
    step = sdpa.graphed(lambda x: x * weight)
    sum(step(torch.full((1,), n, device=device)) for n in (1.0, 2.0, 3.0, 4.0)).backward()
    assert weight.grad.item() == 10 and counts(step) == (0, 1, 3)


def test_a_module_follows_its_mode_and_its_weights(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout()).to(device)
    x = torch.ones(4, device=device)
    step = replaying(model.requires_grad_(False), x)
    assert not step(x).all()
    model.eval()
    for _ in range(3):
        model[0].bias += 1
        torch.testing.assert_close(step(x), model(x))
    model.requires_grad_()
    assert step(x).requires_grad


def test_transforms_and_modes_see_the_operations(device):
    x = torch.ones(2, 2, device=device)
    step = replaying(lambda x: x @ x, x)
    assert torch.equal(torch.vmap(step)(x.expand(3, 2, 2)), 2 * x.expand(3, 2, 2))
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(step(forward_ad.make_dual(x, x))).tangent, 4 * x)
    with FlopCounterMode(display=False) as flops:
        step(x)
    assert flops.get_total_flops() == 16
    assert torch.equal(torch.compile(lambda x: step(x), backend="eager", fullgraph=True)(x), 2 * x)
    assert counts(step)[0] == 0


def test_an_argument_that_aliases_a_static_one_runs_eagerly(device):
    step = sdpa.graphed(lambda x, cache: cache.add_(1)[:1] + x, static=["cache"])
    cache = torch.zeros(2, device=device)
    assert [step(cache[:1], cache).item() for _ in range(4)] == [2, 4, 6, 8]


def test_a_result_that_hides_its_tensors_runs_eagerly(device):
    step = sdpa.graphed(lambda x: SimpleNamespace(out=x * 2))
    kept = [step(torch.full((1,), n, device=device)) for n in range(5)]
    assert [result.out.item() for result in kept] == [0, 2, 4, 6, 8]


def test_a_graphed_function_inside_another_joins_its_graph(device):
    inner, x = sdpa.graphed(double), torch.ones(2, device=device)
    outer = replaying(lambda x: inner(inner(x)), x)
    assert outer(x + 1).tolist() == [8, 8]
    assert counts(inner) == (0, 0, 0)


def test_threads_get_their_own_results(device):
    step = replaying(double, torch.ones(64, device=device))
    right = []

    def work(n):
        x = torch.full((64,), float(n), device=device)
        right.extend([torch.equal(step(x), x * 2) for _ in range(50)])

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 150 and counts(step)[0] > 100


def test_a_failed_recording_leaves_the_rest_working(cpu_recorder):
    """Not on CUDA, where a failed capture can spoil the context for later tests."""
    step = sdpa.graphed(lambda x, wait: x * (x.sum().item() if wait else 2))
    x = torch.ones(2)
    step(x, True)
    with pytest.raises(RuntimeError, match="not permitted while capturing"):
        step(x, True)
    assert torch.is_autocast_cache_enabled()
    assert step(x, True).tolist() == [2, 2]
    assert [step(x, False).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert counts(step)[0] == 1


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (3, {}, "fn must be callable, got int"),
        (double, {"static": ["cache"]}, r"static must name .* has \['x'\], got 'cache'"),
        (double, {"static": 0}, "static must name .* got 0"),
        (double, {"max_graphs": 0}, "max_graphs must be an integer of at least 1, got 0"),
    ],
)
def test_bad_options(fn, options, message):
    with pytest.raises(RuntimeError, match=message):
        sdpa.graphed(fn, **options)


def test_an_object_that_could_change_must_be_static(device):
    step = sdpa.graphed(lambda x, state: x)
    with pytest.raises(RuntimeError, match=r"state must hold only .* got SimpleNamespace"):
        step(torch.ones(1, device=device), SimpleNamespace())


def test_a_built_in_function(device):
    x = torch.ones(2, device=device)
    assert replaying(torch.add, x, x)(x, x + 1).tolist() == [3, 3]


def test_a_method_has_graphs_for_each_instance_and_copy(device):
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.tensor(2.0, device=device))

        @sdpa.graphed
        def step(self, x):
            return x * self.factor

    first, x = Scale(), torch.ones(3, device=device)
    assert [first.step(x).sum().item() for _ in range(4)] == [6] * 4
    second = copy.deepcopy(first)
    second.factor.fill_(5)
    assert [second.step(x).sum().item() for _ in range(3)] == [15] * 3
    assert (first.step.cache_info().hits, second.step.cache_info().hits) == (2, 1)
