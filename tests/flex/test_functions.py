"""What a function may do: indexing, reductions, changes in place, and what goes to the formula."""

import math
from functools import partial, reduce

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import handle_torch_function, has_torch_function_unary

import sdpa
from sdpa.flex_attention import create_block_mask, flex_attention
from tests.support.compare import BF16, F64, assert_close
from tests.support.flex import assert_alike, causal, exact, inputs, learned, weighted
from tests.support.flex_functions import CUSTOM_GRADIENTS, LENGTH, MASKS, SCORES, score_function


@pytest.mark.parametrize("name", MASKS)
def test_common_masks(name, on_cpu):
    qkv, mask_mod = inputs(LENGTH), MASKS[name]()
    blocks = create_block_mask(mask_mod, 2, 2, LENGTH, LENGTH, "cpu", 16)
    assert_alike(flex_attention(*qkv, None, blocks), exact(*qkv, None, mask_mod), qkv)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", SCORES)
def test_common_score_functions(name, backend):
    qkv, (score_mod, tensors) = inputs(LENGTH), score_function(name)
    with sdpa.backend(backend):
        out = flex_attention(*qkv, score_mod)
    assert_alike(out, exact(*qkv, score_mod), [*qkv, *tensors])


def one_by_one(function, table, query, key, value):
    """The function on tensors of no dimensions, in a loop, which is what it means."""
    scores = query @ key.mT / math.sqrt(query.shape[3])
    places = torch.cartesian_prod(*map(torch.arange, scores.shape))
    results = [function(table, scores[tuple(at)].clone(), *at.clone()) for at in places]
    results = [torch.as_tensor(each, dtype=F64).reshape(()) for each in results]
    return weighted(torch.stack(results).view(scores.shape), value)


def changed_through_alias(t, s, b, h, i, j):
    alias = s.double()
    alias *= 2
    return s + alias


def changed_after_use(t, s, b, h, i, j):
    row = t[h, 0] * s.clone()
    s += 1
    i += 1
    return row[1] + s * i


def changed_through_view(t, s, b, h, i, j):
    view = s.unsqueeze(0)
    view *= 2
    return s


def halving_frequencies(t, s, b, h, i, j):
    frequency = torch.tensor(1.0, dtype=F64)
    for _ in range(3):
        s = s + frequency * torch.cos((i - j) * frequency)
        frequency /= 2
    return s


ORDER, BYTES = torch.tensor([2, 0, 3]), torch.tensor([1, 200, 7], dtype=torch.uint8)
PAIRS = torch.tensor([[0, 1], [3, 2], [1, 1]])

# `t` is learned, and has shape (2, 4, 5).
EXPRESSIBLE = {
    "negative indices": lambda t, s, b, h, i, j: s + t[-h, -1 - i, -j],
    "ellipsis": lambda t, s, b, h, i, j: s + t[..., j][h, ..., i],
    "slices": lambda t, s, b, h, i, j: s + t[h, :, j][1:][i - 3] * t[h, i][1::2][-(j % 2)],
    "index of several": lambda t, s, b, h, i, j: s * t[h, PAIRS[i], j].sum() + t[h][ORDER][i, j],
    "new dimensions": lambda t, s, b, h, i, j: (s[None] * t[h, i][:, None]).squeeze(-1)[j],
    "one element": lambda t, s, b, h, i, j: s.view(1, -1) * t[0, 0, :1] + i.reshape(()),
    "unbind": lambda t, s, b, h, i, j: s * t[h].unbind(1)[2][i],
    "stack": lambda t, s, b, h, i, j: torch.stack([s, t[h, i, j], i]).amax() + s,
    "sums": lambda t, s, b, h, i, j: (t[h] * s).sum(0)[j] + t[h].mean(-1, True)[i, 0],
    "sum of all": lambda t, s, b, h, i, j: s * t[h].sum(dtype=F64) + t[h, i].prod() * j,
    "listed dimensions": lambda t, s, b, h, i, j: s * t[h].sum((0, -1)) + t[h].amax([0])[j],
    "extremes": lambda t, s, b, h, i, j: s * t[h, i].max() + torch.min(t[h], s).amin(0)[j],
    "ties": lambda t, s, b, h, i, j: s * (t[h, i] - t[h, i].detach() + 1).amax(),
    "norms": lambda t, s, b, h, i, j: s * (t[h, i] - t[h, j % 4]).norm() + t[h, i].norm(p=1) * j,
    "linalg": lambda t, s, b, h, i, j: torch.linalg.norm(t[h, i] * s) + t[h, i] @ t[b, j % 4],
    "logsumexp": lambda t, s, b, h, i, j: torch.logsumexp(t[h, i] * s, 0) + t[h].select(1, 2)[i],
    "small network": lambda t, s, b, h, i, j: F.linear(
        F.linear(t[h, i] * s, t[0], t[1, :, 0]).relu(), t[1].T
    )[j],
    "long chain": lambda t, s, b, h, i, j: reduce(lambda x, _: x * x.cos(), range(40), t[h, i] * s)[
        j
    ],
    "all and any": lambda t, s, b, h, i, j: s * (t[h, i] > -1).all() + (t[h] > 1).any(0)[j],
    "isin": lambda t, s, b, h, i, j: (
        s + torch.isin(j, ORDER) + 2 * torch.isin(i, ORDER, invert=True)
    ),
    "promotion": lambda t, s, b, h, i, j: s + (BYTES - j).sum() / 100,
    "like an array": lambda t, s, b, h, i, j: s * j.type_as(t[h]) + t[h].new_ones(()),
    "new tensors": lambda t, s, b, h, i, j: s * s.new_tensor([2, 3])[h] + s.new_ones(5)[j],
    "own tensor": lambda t, s, b, h, i, j: s * torch.tensor([2.0, 3.0], device=s.device)[h],
    "constant": lambda t, s, b, h, i, j: 1.5,
    "index alone": lambda t, s, b, h, i, j: j,
    "captured alone": lambda t, s, b, h, i, j: t[0, 0, 0],
    "unchanged": lambda t, s, b, h, i, j: s,
    "only steering": lambda t, s, b, h, i, j: torch.where(t[h, i, j] > 0, s, -s),
    "alias": changed_through_alias,
    "changed after use": changed_after_use,
}


def relu(x):
    """Not torch's, whatever its name."""
    return handle_torch_function(relu, (x,), x) if has_torch_function_unary(x) else x.cos()


INEXPRESSIBLE = {
    "lgamma": lambda t, s, b, h, i, j: torch.lgamma(s * s + t[h, i, j].exp()),
    "cumsum": lambda t, s, b, h, i, j: s * t[h, i].cumsum(0)[j],
    "softmax": lambda t, s, b, h, i, j: F.softmax(t[h, i] * s, 0)[j],
    "max with indices": lambda t, s, b, h, i, j: s * t[h, i].max(0).values,
    "sum with these arguments": lambda t, s, b, h, i, j: s * t[h, i].sum(axis=0),
    "dimensions (0, 1) of 3": lambda t, s, b, h, i, j: (
        s * t.sum((0, 1))[j] + (t * s).sum((0, 1))[j]
    ),
    "changes in place": halving_frequencies,
    "another such index": lambda t, s, b, h, i, j: s * t[h, PAIRS[i], PAIRS[j % 3]].sum(),
    "beside a slice": lambda t, s, b, h, i, j: s * t[:, PAIRS[i], j][h, 1],
    "index of list": lambda t, s, b, h, i, j: s * t[h, [0, 2], j].sum(),
    "what raised": lambda t, s, b, h, i, j: s * torch.as_tensor(j, dtype=F64),
    "complex": lambda t, s, b, h, i, j: (s.to(torch.complex128) * 1j).exp().real,
    "test_functions.relu": lambda t, s, b, h, i, j: relu(s),
    "isinstance": lambda t, s, b, h, i, j: s * 2 if isinstance(j, torch.Tensor) else s,
    "traced value": lambda t, s, b, h, i, j: s * 2 if torch.is_tensor(j) else s,
    "mul_ on a view": changed_through_view,
    "operations": lambda t, s, b, h, i, j: sum((s * n).sin() for n in range(600)) / 600,
}


def check(function):
    """Returns `explain`'s answer."""
    qkv, table = inputs(3, 5, batch=1, dtype=F64), learned(2, 4, 5, dtype=F64)

    def score_mod(*arguments):
        return function(table, *arguments)

    assert_alike(flex_attention(*qkv, score_mod), one_by_one(function, table, *qkv), [*qkv, table])
    return sdpa.explain(*qkv, score_mod=score_mod)


@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_the_kernels_run(name, on_cpu):
    check(EXPRESSIBLE[name])


@pytest.mark.parametrize("name", INEXPRESSIBLE)
def test_the_formula_runs_the_rest_and_explain_names_it(name):
    explanation = check(INEXPRESSIBLE[name])
    assert explanation.backend == "reference"
    assert name in explanation.reasons["cpu"] and "score_mod" in explanation.reasons["cpu"]


@pytest.mark.parametrize("name", CUSTOM_GRADIENTS)
def test_a_gradient_of_the_users_own_is_kept(name):
    score_mod, named = CUSTOM_GRADIENTS[name]
    assert named in check(lambda table, *arguments: score_mod(*arguments)).reasons["cpu"]
    with torch.no_grad(), sdpa.backend("cpu"):
        qkv = inputs(dtype=F64)
        assert_close(flex_attention(*qkv, score_mod), exact(*qkv, score_mod))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tensor_of_the_functions_own_may_change_in_any_mode(mode):
    qkv, score_mod = inputs(3, 5, dtype=F64), partial(halving_frequencies, None)
    with mode():
        assert_close(flex_attention(*qkv, score_mod), one_by_one(halving_frequencies, None, *qkv))


def test_tensors_made_in_inference_mode_may_be_captured(on_cpu):
    with torch.inference_mode():
        qkv, table = inputs(), torch.randn(2, 20)

        def score_mod(s, b, h, i, j):
            return s + table[1][j] * (table * 2)[h, i]

        assert_close(flex_attention(*qkv, score_mod), exact(*qkv, score_mod))


@pytest.mark.parametrize(
    "guarded", [lambda j, entry: (j < 8) & entry, lambda j, entry: (j >= 8) | entry]
)
def test_a_mask_may_index_out_of_range_where_its_left_side_decides(guarded, on_cpu):
    qkv, table = inputs(), torch.arange(8) % 3 > 0
    blocks = create_block_mask(lambda b, h, i, j: guarded(j, table[j]), 1, 1, 20, 20, "cpu")
    want = exact(*qkv, None, lambda b, h, i, j: guarded(j, table[j % 8]))
    assert_alike(flex_attention(*qkv, None, blocks), want, qkv)


def test_a_forced_kernel_refuses_what_it_cannot_express(on_cpu):
    with pytest.raises(RuntimeError, match="cpu cannot express erfinv in score_mod"):
        flex_attention(*inputs(), lambda s, b, h, i, j: s.erfinv())


@pytest.mark.parametrize("last_step", [torch.sin, torch.special.erfc])
def test_hidden_scores_may_be_out_of_range_or_have_no_slope(last_step):
    qkv, table = inputs(), learned(20)

    def mask_mod(b, h, i, j):
        return (i >= j) & (i > 2)

    def score_mod(s, b, h, i, j, distance=lambda i, j: i - j):
        return s + last_step(table[19 - distance(i, j)] * (distance(i, j) + 1).log())

    def safe_everywhere(*arguments):
        return score_mod(*arguments, lambda i, j: (i - j).abs())

    out = flex_attention(*qkv, score_mod, create_block_mask(mask_mod, 1, 1, 20, 20, "cpu"))
    assert_alike(out, exact(*qkv, safe_everywhere, mask_mod), [*qkv, table])


def test_an_inexpressible_mask_goes_to_the_formula():
    def mask_mod(b, h, i, j):
        return torch.gcd(i, j) <= 1 + h

    qkv, (score_mod, tensors) = inputs(), score_function("relative")
    blocks = create_block_mask(mask_mod, 2, 2, 20, 20, "cpu", 4)
    out = flex_attention(*qkv, score_mod, blocks)
    assert_alike(out, exact(*qkv, score_mod, mask_mod), [*qkv, *tensors])
    assert "gcd in mask_mod" in sdpa.explain(*qkv, block_mask=blocks).reasons["cpu"]


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: True if i >= j else i == 0,
        lambda b, h, i, j: i >= j and j > 2,
        lambda b, h, i, j: not i < j,
        lambda b, h, i, j: 0 <= i - j < 4,
        lambda b, h, i, j: max(i, j) == i,
        lambda b, h, i, j: j in (1, 2),
    ],
)
def test_a_branch_raises_and_says_what_to_use(mask_mod):
    with pytest.raises(RuntimeError, match=r"torch\.where"):
        create_block_mask(mask_mod, 1, 1, 20, 20, "cpu")
    with pytest.raises(RuntimeError, match=r"torch\.where"):
        flex_attention(*inputs(), lambda s, *indices: s * mask_mod(*indices))


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (3, RuntimeError, "score_mod must be a function"),
        (causal, TypeError, "4 positional arguments"),
        (lambda s, b, h, i, j: None, RuntimeError, "one number for each score, got NoneType"),
        (lambda s, b, h, i, j: (s, s), RuntimeError, "one number for each score, got tuple"),
        (lambda s, b, h, i, j: s + ORDER, RuntimeError, r"one number .* got shape \(3,\)"),
        (lambda s, b, h, i, j: s.erfc() + ORDER, RuntimeError, r"one number .* got shape \(3,\)"),
        (lambda s, b, h, i, j: s.tahn(), AttributeError, "tahn"),
        (lambda s, b, h, i, j: setattr(s, "data", s * 2) or s, RuntimeError, "data"),
        (lambda s, b, h, i, j: s + i.div_(2), RuntimeError, "can't be cast"),
        (lambda s, b, h, i, j: s + math.exp(h), RuntimeError, r"item\(\)"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), RuntimeError, "random"),
        (lambda s, b, h, i, j: s + ORDER[j], RuntimeError, "out of range"),
        (lambda s, b, h, i, j: s + ORDER[1:][j % 3], RuntimeError, "out of range"),
        (lambda s, b, h, i, j: s + ORDER[1:][-(j % 4)], RuntimeError, "out of range"),
        (lambda s, b, h, i, j: s + i // j, RuntimeError, "by zero"),
    ],
)
def test_a_mistaken_function_raises(score_mod, error, message):
    with pytest.raises(error, match=message):
        flex_attention(*inputs(), score_mod)


def test_a_mistake_shows_before_any_score_is_computed():
    endless = torch.zeros(1, 1, 1, 8).expand(1, 1, 1 << 24, 8)
    with pytest.raises(AttributeError, match="tahn"):
        flex_attention(endless, endless, endless, lambda s, b, h, i, j: s.tahn())


def test_each_call_sees_what_is_captured_now(on_cpu):
    qkv, state = inputs(), {"table": torch.randn(20), "factor": 2}

    def score_mod(s, b, h, i, j):
        return s * state["factor"] + state["table"][j]

    for change in (dict, state["table"].neg_, lambda: state.update(table=learned(20), factor=0.5)):
        change()
        assert_close(flex_attention(*qkv, score_mod), exact(*qkv, score_mod))


def test_a_captured_tensor_may_not_change_before_backward(on_cpu):
    table = torch.randn(20)
    out = flex_attention(*inputs(), lambda s, b, h, i, j: s * table[j])
    table.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_scores_of_16_bit_inputs_are_float32(on_cpu):
    qkv, table, seen = inputs(dtype=BF16), learned(20, dtype=BF16), []

    def score_mod(s, b, h, i, j):
        seen.append((s.dtype, i.dtype))
        return s + table[j]

    assert_alike(flex_attention(*qkv, score_mod), exact(*qkv, score_mod), [*qkv, table])
    assert seen[0] == (torch.float32, torch.int64)
