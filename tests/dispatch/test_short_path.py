"""The short path for eager calls gives what the ordinary one gives, and hides from no observer."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa
from sdpa._api.dense import attention_problem
from sdpa._dispatch import short_path
from sdpa._dispatch.plan import attend
from tests.support import oracle
from tests.support.compare import BF16, DTYPES, assert_close, leaf, randn
from tests.support.inputs import LAYOUTS, qkv

FORWARD = torch.ops.sdpa.attention_forward.default
WATCHERS = [nullcontext, partial(FlopCounterMode, display=False)]
OPTIONS = [
    {},
    {"causal": True, "scale": -0.3},
    {"window": (5, 2), "softcap": 1.5},
    {"causal": True, "align": "top_left", "mask": (torch.arange(33) > 2).view(1, 1, 1, 33)},
]


@pytest.fixture
def served(monkeypatch):
    """The outputs that came by the short path."""
    return spy_on(monkeypatch, "_forward")


def spy_on(monkeypatch, name):
    results, call = [], getattr(short_path, name)

    def spy(*arguments):
        result = call(*arguments)
        results.extend([] if result is None else [result])
        return result

    monkeypatch.setattr(short_path, name, spy)
    return results


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 70])
@pytest.mark.parametrize("options", OPTIONS)
def test_both_paths_give_the_same_bits(served, dtype, rows, options):
    inputs = qkv(rows, 33, 24, dtype, batch=2, heads=4, kv_heads=2, value_dim=5)
    inputs = [LAYOUTS["length_before_heads"](tensor) for tensor in inputs]
    out = sdpa.attention(*inputs, **options)
    want, _ = attend(attention_problem(*inputs, **options))
    assert len(served) == 1
    assert torch.equal(out, want) and out.stride() == want.stride()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_pytorchs_signature_takes_it_routed_or_not(served, mode):
    inputs = [leaf(tensor) for tensor in qkv(3, 9, heads=4, kv_heads=2)]
    options = {"is_causal": True, "enable_gqa": True}
    with mode(), sdpa.activate():
        sdpa.scaled_dot_product_attention(*inputs, **options)
        torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
    assert len(served) == 2
    for out in served:
        assert not out.requires_grad
        assert_close(out, oracle.scaled_dot_product_attention(*inputs, **options))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 8), (2, 5, 8), (2, 5, 8)],
        [(2, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 1, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8), (3, 5)],
    ],
)
def test_what_needs_broadcasting_goes_the_ordinary_way(served, shapes):
    inputs = [randn(*shape) for shape in shapes]
    out = sdpa.scaled_dot_product_attention(*inputs)
    assert not served
    assert_close(out, oracle.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": randn(1, 2, 9, 16), "value": randn(1, 2, 9, 16)}, "without enable_gqa=True"),
        ({"key": randn(1, 4, 9, 16, dtype=BF16)}, "must share a dtype"),
        ({"key": randn(1, 4, 8, 16)}, "must have the same length"),
        ({"key": randn(1, 4, 9, 16).to("meta")}, "must be on one device"),
        ({"attn_mask": randn(1, 1, 3, 8)}, "must broadcast to the scores' shape"),
    ],
)
def test_errors_keep_their_wording(change, message):
    inputs = dict(zip(("query", "key", "value"), qkv(3, 9, heads=4), strict=True))
    with pytest.raises(RuntimeError, match=message):
        sdpa.scaled_dot_product_attention(**inputs | change)


@pytest.mark.parametrize(
    "observer",
    [
        lambda: torch.autocast("cpu"),
        forward_ad.dual_level,
        torch.autograd.profiler.profile,
        lambda: torch.device("cpu"),
        lambda: sdpa.backend("reference"),
    ],
)
def test_it_stands_aside_for_every_mode(served, observer):
    with observer():
        sdpa.attention(*qkv(3, 9))
    assert not served


@pytest.mark.parametrize("index", range(4))
def test_any_input_gets_its_gradient(index):
    inputs = [*qkv(3, 9), randn(1, 1, 3, 9)]
    inputs[index].requires_grad_()
    got, want = (
        torch.autograd.grad(each.scaled_dot_product_attention(*inputs).sum(), inputs[index])
        for each in (sdpa, oracle)
    )
    assert_close(got[0], want[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [0, 3, 70])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("watcher", WATCHERS)
def test_both_paths_give_the_same_gradients(monkeypatch, dtype, rows, options, watcher):
    """A mode that begins after forward sees the public backward operator."""
    forwards, backwards = (spy_on(monkeypatch, f) for f in ("_forward_for_backward", "_backward"))
    inputs = qkv(rows, 33, 24, dtype, batch=2, heads=4, kv_heads=2, value_dim=5)
    inputs = [leaf(LAYOUTS["length_before_heads"](tensor)) for tensor in inputs]
    out = sdpa.attention(*inputs, **options)
    want, _ = attend(attention_problem(*inputs, **options))
    upstream = torch.randn_like(out)
    with watcher():
        grads = torch.autograd.grad(out, inputs, upstream)
    assert (len(forwards), len(backwards)) == (1, watcher is nullcontext)
    assert torch.equal(out, want) and out.stride() == want.stride()
    assert all(map(torch.equal, grads, torch.autograd.grad(want, inputs, upstream)))


@pytest.mark.parametrize("options", OPTIONS)
def test_its_backward_can_be_differentiated(monkeypatch, options):
    forwards = spy_on(monkeypatch, "_forward_for_backward")
    inputs = [leaf(tensor) for tensor in qkv(3, 33, 2, torch.float64, batch=1, heads=1)]
    assert torch.autograd.gradgradcheck(partial(sdpa.attention, **options), inputs, fast_mode=True)
    assert forwards


@pytest.mark.parametrize("rows", [16, 31])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_backward_takes_the_kernel_that_forward_took(rows, watcher):
    """One key has all the weight, and one bit of its score is far more than `exp` can take."""
    query, key, value = qkv(rows, 200, 64, heads=1)
    out = sdpa.attention(query * 1e6, key * 1e6, value.requires_grad_())
    with watcher():
        (grad,) = torch.autograd.grad(out.sum(), value)
    assert_close(grad.sum(2), torch.full_like(grad.sum(2), rows))


def test_only_wanted_gradients_are_returned():
    query, key, value = qkv(3, 9)
    out, seen = sdpa.attention(query, key, leaf(value)), []
    out.grad_fn.register_hook(lambda grads, _: seen.extend(grad is not None for grad in grads))
    out.sum().backward()
    assert seen == [False, False, True]


def test_the_error_of_a_saving_hook_is_not_retried():
    errors = [RuntimeError("disk full")]

    def pack(tensor):
        if errors:
            raise errors.pop()
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with hooks, pytest.raises(RuntimeError, match="disk full"):
        sdpa.attention(*map(leaf, qkv(3, 9)))


def test_tensors_that_autograd_cannot_save_go_the_ordinary_way(monkeypatch):
    forwards, escaped = spy_on(monkeypatch, "_forward_for_backward"), []
    query, key, value = map(leaf, qkv(3, 9))
    with torch.inference_mode():
        mask = randn(1, 1, 3, 9)
    torch.func.grad(lambda tensor: (escaped.append(tensor * 1), tensor.sum())[1])(query)
    for out in (
        sdpa.attention(escaped[0], key, value),
        sdpa.attention(query, key, value, mask=mask),
    ):
        assert torch.autograd.grad(out.square().sum(), query)[0].any()
    assert not forwards


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_a_checkpoint_may_recompute_the_ordinary_way(monkeypatch, dtype):
    forwards = spy_on(monkeypatch, "_forward_for_backward")
    query, key, value = inputs = [leaf(each) for each in qkv(3, 9, 8, dtype, batch=1, heads=2)]
    mask = (torch.arange(9) > 2).expand(2, 2, 3, 9)

    def attend(*inputs):
        return sdpa.attention(*(each.expand(2, -1, -1, -1) for each in inputs), mask=mask).square()

    out = checkpoint(attend, query, key, value, use_reentrant=False)
    with FlopCounterMode(display=False):
        grads = torch.autograd.grad(out.sum(), inputs)
    assert len(forwards) == 1
    assert all(map(torch.equal, grads, torch.autograd.grad(attend(*inputs).sum(), inputs)))


def test_routed_training_takes_it_only_where_pytorch_saves_the_inputs(monkeypatch):
    forwards = spy_on(monkeypatch, "_forward_for_backward")
    with sdpa.activate():
        torch.nn.functional.scaled_dot_product_attention(*map(leaf, qkv(3, 9, value_dim=5)))
        visible = torch.ones(1, 1, 3, 9, dtype=torch.bool)
        torch.nn.functional.scaled_dot_product_attention(*map(leaf, qkv(3, 9)), visible)
        assert not forwards
        torch.nn.functional.scaled_dot_product_attention(*map(leaf, qkv(3, 9)))
    assert len(forwards) == 1


def test_tracers_record_the_public_operator():
    def attend(query, key, value):
        return sdpa.attention(query, key, value)

    inputs = qkv(3, 9)
    assert FORWARD in [node.target for node in make_fx(attend)(*inputs).graph.nodes]
    assert "sdpa::attention_forward" in str(torch.jit.trace(attend, inputs).graph)
