"""Functions under `torch.compile` and `torch.export`."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import sdpa
from sdpa.flex_attention import AuxRequest, create_block_mask, flex_attention
from tests.support.compare import BF16, assert_close
from tests.support.flex import FLEX_BACKWARD, FLEX_FORWARD, assert_alike, causal, exact, inputs
from tests.support.flex_functions import CUSTOM_GRADIENTS, LENGTH, MASKS, SCORES, score_function
from tests.support.spying import names, operator_calls

pytestmark = pytest.mark.usefixtures("fresh_compiler")

slow = partial(pytest.param, marks=pytest.mark.slow)
COMPILERS = ["eager", "aot_eager", slow("inductor")]


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def only_slowly_but(quick, cases):
    return [each if each in quick else slow(each) for each in cases]


class Layer(nn.Module):
    """Makes its own block mask, and has functions that depend on the length."""

    def __init__(self, attend=flex_attention):
        super().__init__()
        self.table, self.attend = nn.Parameter(torch.randn(2, 9)), attend
        self.register_buffer("reach", torch.tensor([5, 11]))

    def functions(self, rows, keys):
        def score_mod(s, b, h, i, j):
            return s * (20 / rows) ** 0.5 + self.table[h, (i - j).clamp(-4, 4) + 4] + j / keys

        def mask_mod(b, h, i, j):
            return (j <= i + keys - rows) & (i - j < self.reach[b])

        return score_mod, mask_mod

    def forward(self, query, key, value):
        rows, keys = query.shape[2], key.shape[2]
        score_mod, mask_mod = self.functions(rows, keys)
        blocks = create_block_mask(mask_mod, 2, None, rows, keys, query.device, 8)
        return self.attend(query, key, value, score_mod, blocks)

    def check(self, run, rows=20, keys=30, table=None):
        qkv = inputs(rows, keys)
        want = exact(*qkv, *self.functions(rows, keys))
        got = run(*qkv)
        if table is not None:  # A loaded program has parameters of its own.
            grads = [torch.autograd.grad(out.sum(), leaf, retain_graph=True)[0]
                     for out, leaf in ((got, table), (want, self.table))]  # fmt: skip
            assert_close(*grads)
        assert_alike(got, want, [*qkv, self.table] if table is None else qkv)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_module_runs_the_kernels(compiler):
    layer = Layer()
    run = compiled(layer, compiler)
    layer.check(run)
    with torch.no_grad():
        layer.table.neg_()
        layer.reach.add_(2)
    with operator_calls() as calls:
        layer.check(run)
    assert {FLEX_FORWARD, FLEX_BACKWARD, "sdpa::classify_blocks"} <= names(calls)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_one_graph_serves_all_lengths(compiler, on_cpu):
    layer, counter = Layer(), CompileCounterWithBackend(compiler)
    run = compiled(layer, counter, dynamic=True)
    for rows, keys in ((20, 30), (33, 41), (17, 100)):
        layer.check(run, rows, keys)
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", only_slowly_but(["chosen tiles", "text to images"], MASKS))
def test_common_masks(name, on_cpu):
    qkv, mask_mod = inputs(LENGTH), MASKS[name]()
    blocks = compiled(create_block_mask)(mask_mod, 2, 2, LENGTH, LENGTH, "cpu", 16)
    assert_alike(compiled(flex_attention)(*qkv, None, blocks), exact(*qkv, None, mask_mod), qkv)


@pytest.mark.parametrize("name", only_slowly_but(["dense bias", "second product"], SCORES))
def test_common_score_functions(name, on_cpu):
    qkv, (score_mod, tensors) = inputs(LENGTH), score_function(name)
    out = compiled(flex_attention)(*qkv, score_mod)
    assert_alike(out, exact(*qkv, score_mod), [*qkv, *tensors])


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_captured_numbers_may_change(compiler, dynamic, on_cpu):
    def functions(cap, reach):
        return (
            lambda s, b, h, i, j: cap * torch.tanh(s / cap) + (j % reach) / (reach + 1),
            lambda b, h, i, j: (i - j).abs() <= reach,
        )

    run, qkv = compiled(flex_attention, compiler, dynamic=dynamic), inputs()
    for numbers in ((2.0, 3), (0.5, 5), (1.25, 7), (1.25, 4)):
        score_mod, mask_mod = functions(*numbers)
        blocks = create_block_mask(mask_mod, None, None, 20, 20, "cpu", 4)
        assert_alike(run(*qkv, score_mod, blocks), exact(*qkv, score_mod, mask_mod), qkv)


def test_a_tensor_computed_in_the_graph_passes_its_gradient_on(on_cpu):
    def attend(attention, query, key, value):
        gate = query.sum(-1).sigmoid().cumsum(-1)
        return attention(query, key, value, lambda s, b, h, i, j: s + gate[b, h, j] * s.sin())

    qkv = inputs()
    assert_alike(compiled(attend)(flex_attention, *qkv), attend(exact, *qkv), qkv)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s,
        lambda s, b, h, i, j: 1.5,
        lambda s, b, h, i, j: j,
        lambda s, b, h, i, j: s.mul_(2) * s.new_ones(1),
        lambda s, b, h, i, j: s * torch.tensor([2.0, 3.0])[h],
    ],
    ids=["unchanged", "number", "index", "in place", "own tensor"],
)
def test_unusual_results(score_mod, on_cpu):
    qkv = inputs()
    assert_alike(compiled(flex_attention)(*qkv, score_mod), flex_attention(*qkv, score_mod), qkv)


def test_other_options_and_extra_results(on_cpu):
    qkv, (score_mod, tensors) = inputs(heads=2, key_heads=1), score_function("relative")
    blocks, bias = create_block_mask(causal, None, None, 20, 20, "cpu"), torch.randn(20, 20)
    options = {"score_mod": score_mod, "block_mask": blocks}

    def results(*qkv):
        out, lse = sdpa.attention(
            *qkv, **options, mask=bias, window=(7, 0), softcap=2.0, dropout_p=0.3, return_lse=True
        )
        _, aux = flex_attention(*qkv, **options, enable_gqa=True, return_aux=AuxRequest(True, True))
        return out + (lse * aux.lse + aux.max_scores)[..., None]

    run = compiled(results)
    run(*qkv)
    with torch.random.fork_rng():
        want = results(*qkv)
    assert_alike(run(*qkv), want, [*qkv, *tensors])


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_forced_backend_is_obeyed(place):
    def forced(run, name, *qkv):
        with sdpa.backend(name):
            return run(*qkv)

    qkv, softcap = inputs(), score_function("softcap")[0]
    attend = partial(flex_attention, score_mod=softcap)
    inside, outside = compiled(partial(forced, attend)), partial(forced, compiled(attend))
    run = inside if place == "inside" else outside
    for name in ("reference", "cpu"):
        run(name, *qkv)
        with operator_calls() as calls:
            assert_close(run(name, *qkv), exact(*qkv, softcap))
        assert (FLEX_FORWARD in names(calls)) == (name == "cpu")


def test_a_graph_break_inside_a_function(on_cpu):
    def score_mod(s, b, h, i, j):
        torch._dynamo.graph_break()
        return s * (1 + h)

    def mask_mod(b, h, i, j):
        torch._dynamo.graph_break()
        return i >= j

    def attend(*qkv):
        return flex_attention(*qkv, score_mod, create_block_mask(mask_mod, 1, 1, 20, 20, "cpu")) * 2

    qkv = inputs()
    got = torch.compile(attend, backend="aot_eager")(*qkv)
    assert_alike(got, exact(*qkv, score_mod, mask_mod) * 2, qkv)


def test_a_branch_raises_as_in_eager_code():
    run = torch.compile(flex_attention, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"torch\.where"):
        run(*inputs(), lambda s, b, h, i, j: s if i > j else -s)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_inexpressible_functions(compiler):
    qkv, (relative, tensors) = inputs(), score_function("relative")

    def score_mod(*arguments):
        return torch.special.erfc(relative(*arguments))

    def mask_mod(b, h, i, j):
        return torch.special.erfc(i - j) <= 1

    def attend(*qkv):
        return flex_attention(*qkv, score_mod, create_block_mask(mask_mod, 1, 1, 20, 20, "cpu", 8))

    want = exact(*qkv, score_mod, mask_mod)
    assert_alike(compiled(attend, compiler)(*qkv), want, [*qkv, *tensors])


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", CUSTOM_GRADIENTS)
def test_a_gradient_of_the_users_own_is_kept(name, compiler):
    (query, key, value), (score_mod, _) = inputs(), CUSTOM_GRADIENTS[name]
    qkv = query.detach(), key, value
    got = compiled(flex_attention, compiler)(*qkv, score_mod)
    assert_alike(got, exact(*qkv, score_mod), [key, value])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_in_compiled_code(reentrant, on_cpu):
    layer = Layer()
    layer.check(compiled(lambda *qkv: checkpoint(layer, *qkv, use_reentrant=reentrant)))


def test_autocast_in_compiled_code(on_cpu):
    qkv, (score_mod, tensors) = inputs(), score_function("second product")
    with torch.autocast("cpu", BF16):
        got = compiled(flex_attention)(*qkv, score_mod)
    assert got.dtype == BF16
    assert_alike(got, exact(*qkv, score_mod), [*qkv, *tensors])


@pytest.mark.parametrize("strict", [False, slow(True)])
def test_an_exported_program_loads_and_trains_at_other_lengths(strict):
    layer, file = Layer(), io.BytesIO()
    shapes = [{2: torch.export.Dim.DYNAMIC}] * 3
    example = tuple(each.detach() for each in inputs(20, 30))
    program = torch.export.export(layer, example, dynamic_shapes=shapes, strict=strict)
    assert "sdpa.flex_forward" in str(program.graph)
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    layer.check(loaded, 33, 50, loaded.table)
    layer.check(program.run_decompositions().module(), 41, 43)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_grad_still_trains(strict):
    layer = Layer()
    with torch.no_grad():
        program = torch.export.export(layer, tuple(inputs(20, 30)), strict=strict)
    layer.check(program.module())
