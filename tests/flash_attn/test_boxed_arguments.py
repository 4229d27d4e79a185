"""flash-attn takes tensors and NumPy values for its numbers and flags."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from sdpa._core.problem import Problem
from sdpa.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.compare import randn
from tests.support.sequence_oracle import assert_same_bits, offsets, rotary_tables

BOXES = {
    "tensor": torch.tensor,
    "vector": lambda value: torch.tensor([value]),
    "array": np.array,
    "numpy scalar": lambda value: np.array(value)[()],
    "narrow numpy scalar": lambda value: {int: np.int16, float: np.float32}.get(
        type(value), np.bool_
    )(value),
}
SCORING = {"softmax_scale": 0.25, "softcap": 2.0}
TRAINING = {"dropout_p": 0.25, "deterministic": True, "return_attn_probs": True}


def dense(**options):
    return flash_attn_func(*randn(3, 2, 12, 2, 8), **options)


def packed(**options):
    return flash_attn_varlen_func(*randn(3, 12, 2, 8), offsets([9, 3]), offsets([5, 7]), **options)


def cached(**options):
    tables = rotary_tables(20, 4, torch.float32)
    (q, k, v), caches = randn(3, 2, 3, 2, 8), randn(2, 2, 20, 2, 8)
    return flash_attn_with_kvcache(q, *caches, k, v, *tables, 9, **options)


CALLS = [
    (dense, SCORING),
    (dense, {"softcap": -1.0, "dropout_p": 0.0, "return_attn_probs": False}),
    (dense, SCORING | TRAINING),
    (packed, SCORING | TRAINING | {"max_seqlen_q": 9, "max_seqlen_k": 7}),
    (cached, SCORING | {"rotary_interleaved": False, "num_splits": 2, "return_softmax_lse": True}),
]


def seeded(call, **options):
    torch.manual_seed(0)
    return call(**options)


@pytest.mark.parametrize("box", BOXES.values(), ids=BOXES)
@pytest.mark.parametrize(("call", "options"), CALLS)
@pytest.mark.parametrize(("causal", "window"), [(False, (3, 1)), (True, (-1, 2))])
def test_every_option_may_be_boxed(box, call, options, causal, window):
    options = options | {"causal": causal}
    boxed = {name: box(value) for name, value in options.items()}
    got = seeded(call, **boxed, window_size=[box(side) for side in window])
    assert_same_bits(got, seeded(call, **options, window_size=window))


@pytest.mark.parametrize("box", [torch.tensor, np.array])
@pytest.mark.parametrize(("call", "options"), CALLS)
def test_a_window_may_be_one_array(box, call, options):
    got = seeded(call, **options, window_size=box([3, -1]))
    assert_same_bits(got, seeded(call, **options, window_size=(3, -1)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("window_size", torch.tensor(3)),
        ("window_size", torch.tensor([1.0, 2.0])),
        ("window_size", np.array([1, 2, 3])),
        ("window_size", torch.ones(2, 2, dtype=torch.int64)),
        ("max_seqlen_q", torch.tensor([9, 3])),
        ("max_seqlen_q", torch.tensor(8)),
        ("max_seqlen_k", np.float32(7)),
        ("softcap", torch.ones(2)),
        ("dropout_p", torch.tensor(1.5)),
    ],
)
def test_a_bad_box_is_named(name, value):
    with pytest.raises(RuntimeError, match=name):
        packed(**{"max_seqlen_q": 9, "max_seqlen_k": 7, name: value})


class Bounds(TorchDispatchMode):
    """The bounds that reach the operator. A GPU sizes its grid by them."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.sdpa.attention_forward.default:
            problem = Problem(*args)
            self.seen = problem.max_rows, problem.max_keys
        return operator(*args, **(kwargs or {}))


def test_a_tensor_as_max_seqlen_bounds_the_grid():
    with Bounds() as bounds:
        packed(max_seqlen_q=torch.tensor(9), max_seqlen_k=torch.tensor(7, dtype=torch.int32))
    assert bounds.seen == (9, 7)


def attend(x, cu_seqlens, longest):
    return flash_attn_varlen_func(x, x, x, cu_seqlens, cu_seqlens, longest, longest)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda *example: make_fx(attend)(*example),
        lambda *example: torch.jit.trace(attend, example),
        lambda *_: torch.compile(attend, backend="eager", fullgraph=True),
    ],
    ids=["make_fx", "jit", "compile"],
)
def test_no_tracer_freezes_a_tensor_as_max_seqlen(trace):
    x = randn(12, 2, 8)
    traced = trace(x, offsets([6, 6]), torch.tensor(6))
    for lengths in ([6, 6], [1, 11]):
        got = traced(x, offsets(lengths), torch.tensor(max(lengths)))
        assert_same_bits(got, attend(x, offsets(lengths), max(lengths)))


def test_a_max_seqlen_without_one_value_is_no_bound():
    x, lengths = randn(2, 12, 2, 8), ([6, 6], [1, 11])
    tables = torch.stack([offsets(each) for each in lengths])
    got = torch.vmap(attend)(x, tables, torch.tensor([6, 11]))
    assert_same_bits(got, torch.stack([attend(x[at], tables[at], 11) for at in range(2)]))
    with FakeTensorMode():
        cu_seqlens = torch.empty(3, dtype=torch.int32)
        assert attend(torch.empty(12, 2, 8), cu_seqlens, cu_seqlens.max()).shape == (12, 2, 8)


@pytest.mark.slow
def test_one_graph_serves_any_window_in_a_tensor():
    compiled = torch.compile(flash_attn_func, backend="aot_eager", fullgraph=True)
    inputs = randn(3, 1, 12, 2, 8).unbind()
    for window in ([3, 1], [-5, 2]):
        got = compiled(*inputs, window_size=torch.tensor(window))
        assert_same_bits(got, flash_attn_func(*inputs, window_size=window))


def test_a_learned_number_is_warned_that_it_gets_no_derivative():
    scale = torch.tensor(0.3)
    with pytest.warns(UserWarning, match="no derivative"):
        torch.func.jvp(lambda each: dense(softmax_scale=each), (scale,), (scale,))
    with pytest.warns(UserWarning, match="no derivative"):
        dense(softmax_scale=scale.requires_grad_())
