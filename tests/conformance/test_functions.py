"""`score_mod` and `block_mask`: each instruction, each other option, blocks, captures, faults."""

import math
from functools import reduce

import pytest
import torch

import sdpa
from sdpa._core.programs.builder import Operands
from sdpa._core.programs.format import ARITHMETIC, HEADER_WORDS, INSTRUCTION_WORDS
from sdpa._core.programs.tracing import trace_score
from tests.support.compare import BF16, DTYPES, F16, F32, F64, assert_close, leaf, randn
from tests.support.conformance import instructions
from tests.support.conformance.checks import QKV
from tests.support.conformance.functions import (
    FULL,
    HIDDEN,
    PARTIAL,
    block_mask,
    check_functions,
)
from tests.support.conformance.instructions import INTEGER_OPERATIONS, REAL_OPERATIONS

BACKEND_NAMES = ("cpu", "reference", "triton")  # The others decline functions.


def relative_bias(t, score, b, h, i, j):
    return score * t.heat[h] + t.table[h, (i - j).clamp(-9, 9)] + 0.1 * b


def documents(t, b, h, i, j):
    return (t.document[i] == t.document[j]) | ((j + h + b) % 37 == 0)


def causal(t, b, h, i, j):
    return j <= i


def learned(heads, length=300):
    """Arguments of `check_functions` for the two functions above."""
    captures = {"heat": randn(heads) / 4 + 1, "table": randn(heads, 19)}
    captures["document"] = torch.arange(length) // 45
    return {"score_mod": relative_bias, "mask_mod": documents, "captures": captures}


def scores_of(backend, function, heads, rows):
    """`function(head, row)` as the backend computes it: a lone score is its row's LSE."""
    inputs = map(backend.place, backend.qkv(rows, 1, dtype=F32, heads=heads))
    _, lse = sdpa.attention(
        *inputs, score_mod=lambda s, b, h, i, j: function(h, i), return_lse=True
    )
    return lse[0].cpu()


def integers_from(backend, function, rows):
    """The int64 `function(row)`, exactly. Each head carries 16 of its bits."""
    pieces = scores_of(backend, lambda h, i: (function(i) >> 16 * h) & 0xFFFF, 4, rows).long()
    return reduce(torch.bitwise_or, [piece << 16 * h for h, piece in enumerate(pieces)])


def assert_reals(backend, function, want, tolerance):
    """`function(row)` is `want` within a relative `tolerance`, and infinite or NaN where it is."""
    placed = backend.place(want)

    def kind(x):
        return x.isnan() + 2 * x.isposinf() + 3 * x.isneginf()

    def kind_and_error(h, i):
        got = function(i)
        return torch.where(h == 0, kind(got), torch.where(got.isfinite(), got - placed[i], 0))

    kinds, errors = scores_of(backend, kind_and_error, 2, len(want))
    assert torch.equal(kinds.long(), kind(want))
    assert (errors.abs() <= tolerance * want.nan_to_num(0, 0, 0).abs()).all()


def test_the_operations_below_use_every_arithmetic_instruction():
    used = set()
    for operation in INTEGER_OPERATIONS.values():
        words = trace_score(lambda s, b, h, i, j, f=operation: f(i, j), F32, Operands("cpu"))
        used |= set(words[HEADER_WORDS::INSTRUCTION_WORDS])
    for operation in REAL_OPERATIONS.values():
        words = trace_score(lambda s, b, h, i, j, f=operation: f(s, s + 1), F32, Operands("cpu"))
        used |= set(words[HEADER_WORDS::INSTRUCTION_WORDS])
    assert used >= ARITHMETIC.keys()


@pytest.mark.parametrize("stored", [torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("name", INTEGER_OPERATIONS)
def test_integer_instructions_are_exact_in_64_bits(backend, name, stored):
    operation, pairs = INTEGER_OPERATIONS[name], instructions.integer_pairs(stored)
    a, b = map(backend.place, pairs)
    got = integers_from(backend, lambda i: operation(a[i].long(), b[i].long()), len(a))
    assert torch.equal(got, operation(*[each.long() for each in pairs]))


def test_products_of_indices_pass_32_bits(backend):
    def power(i):
        return i * i * i * i * i * -i + (i << 30) + (1 << i)

    assert torch.equal(integers_from(backend, power, 130), power(torch.arange(130)))


@pytest.mark.parametrize(("real", "tolerance"), [(F32, 1e-5), (F64, 1e-12)], ids=["f32", "f64"])
@pytest.mark.parametrize("name", REAL_OPERATIONS)
def test_real_instructions(backend, name, real, tolerance):
    operation, pairs = REAL_OPERATIONS[name], instructions.real_pairs(real)
    a, b = map(backend.place, pairs)
    want = operation(*[each.double() for each in pairs]).to(real)
    assert_reals(backend, lambda i: operation(a[i], b[i]), want, tolerance)


def test_whole_quotients_and_roots_are_exact(backend):
    def whole(i):
        return ((i * 49 / 49).floor() + (i * i).sqrt().floor() + (i * 3 / 3).ceil()).long()

    assert torch.equal(integers_from(backend, whole, 200), 3 * torch.arange(200))


@pytest.mark.parametrize("source", instructions.DTYPES, ids=str)
def test_loads_and_casts(backend, source):
    numbers = [0, 1, 0.3, 1.7, 100.9, 127]
    if source.is_signed:
        numbers += [-0.3, -1, -2.5, -128]
    if source.itemsize > 1:
        numbers += [128, 255, 256, 257, 2049, 4099, -300, 30001]
    values = torch.tensor(numbers, dtype=F64).to(source)
    placed, count = backend.place(values), len(instructions.DTYPES)

    def cast(value, target):
        # A real number beyond an integer type's range has no defined result.
        is_narrowing = source.is_floating_point and target not in (torch.bool, F16, BF16, F32, F64)
        return (value.clamp(0, 127) if is_narrowing and target.itemsize == 1 else value).to(target)

    def each_cast(h, i):
        casts = [cast(placed[i], target).float() for target in instructions.DTYPES]
        return sum(torch.where(h == head, each, 0) for head, each in enumerate(casts))

    want = torch.stack([cast(values, target).float() for target in instructions.DTYPES])
    assert torch.equal(scores_of(backend, each_cast, count, len(values)), want)


@pytest.mark.parametrize("name", REAL_OPERATIONS)
def test_derivatives_of_real_instructions(backend, name):
    def score_mod(t, score, b, h, i, j):
        # Both operands stay within (0.55, 0.95) and (0.5, 0.52), clear of every jump.
        first, second = 0.75 + 0.2 * score.sin(), 0.51 + 0.01 * (t.bias[j] + score).cos()
        return score + 3 * REAL_OPERATIONS[name](first, second)

    arguments = {"score_mod": score_mod, "captures": {"bias": randn(21)}, "wrt": (*QKV, "bias")}
    check_functions(backend, *backend.qkv(19, 21, heads=1), **arguments)


OPTIONS = {
    "alone": dict,
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (20, 7), "align": "top_left"},
    "softcap": lambda: {"softcap": 1.5, "scale": 0.4},
    "alibi": lambda: {"alibi_slopes": torch.rand(2, 2) / 4},
    "sinks": lambda: {"sinks": randn(2)},
    "dropout": lambda: {"dropout_p": 0.3},
    "boolean mask": lambda: {"mask": torch.rand(2, 1, 70, 100) < 0.7},
    "additive mask": lambda: {"mask": randn(70, 100).masked_fill(randn(70, 100) > 1, -math.inf)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_with_each_other_option(backend, name):
    options = OPTIONS[name]()
    wrt = [n for n in ("sinks", "mask") if n in options and options[n].is_floating_point()]
    inputs = backend.qkv(70, 100, batch=2, heads=2)
    check_functions(backend, *inputs, **learned(2), wrt=(*QKV, "heat", "table", *wrt), **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_with_all_options_and_grouped_heads(backend, dtype):
    options = {"window": (100, 30), "softcap": 3.0, "alibi_slopes": torch.rand(4) / 8}
    options |= {"sinks": randn(4), "dropout_p": 0.2, "mask": randn(1, 4, 1, 150, dtype=dtype)}
    wrt = *QKV, "heat", "table", "sinks", "mask"
    inputs = backend.qkv(135, 150, dtype=dtype, heads=4, kv_heads=2)
    arguments = learned(4) | {"score_mod": lambda t, s, b, h, i, j: relative_bias(t, s, 0, h, i, j)}
    check_functions(backend, *inputs, **arguments, wrt=wrt, **options)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("rows", "keys", "heads", "kv_heads", "block_size"),
    [(1, 700, 6, 2, (128, 128)), (5, 77, 2, 2, (2, 24)), (16, 530, 6, 1, (7, 64))],
)
def test_decode(backend, rows, keys, heads, kv_heads, block_size, dtype):
    def own_stretch(t, b, h, i, j):
        return ((j // 64 + h + b) % 3 != 0) & (j <= i + keys - rows)

    inputs = backend.qkv(rows, keys, dtype=dtype, batch=2, heads=heads, kv_heads=kv_heads)
    arguments = learned(heads) | {"mask_mod": own_stretch, "block_size": block_size}
    check_functions(backend, *inputs, **arguments, wrt=())


@pytest.mark.parametrize("shared", [(1, 1), (2, 1), (1, 2), (2, 2)], ids=str)
@pytest.mark.parametrize("block_size", [(1, 1), (7, 7), (50, 9), (64, 64), (2**30,) * 2], ids=str)
def test_unlisted_blocks_hide_and_full_ones_ignore_the_mask(backend, block_size, shared):
    rows, keys = 70, 135
    states = torch.randint(3, (*shared, -(-rows // block_size[0]), -(-keys // block_size[1])))
    states[0, 0, 0, 0] = PARTIAL
    blocks = {"states": states, "block_size": block_size}
    inputs = backend.qkv(rows, keys, batch=2, heads=2, kv_heads=1)
    check_functions(backend, *inputs, mask_mod=lambda t, b, h, i, j: (i + j + h) % 3 > b, **blocks)


def test_rows_and_keys_with_no_block_get_zeros(backend):
    states = torch.tensor([[[[HIDDEN, HIDDEN], [FULL, HIDDEN]]]])
    blocks = {"mask_mod": causal, "states": states, "block_size": (64, 64)}
    results = check_functions(backend, *backend.qkv(100, 100), **blocks)
    assert not results.out[:, :, :64].any() and (results.lse[:, :, :64] == -math.inf).all()
    assert not results.grad_key[:, :, 64:].any()


@pytest.mark.parametrize(("rows", "keys"), [(0, 5), (5, 0)])
def test_nothing_to_attend(backend, rows, keys):
    arguments = learned(2) | {"states": torch.full((1, 1, 1, 1), PARTIAL), "wrt": (*QKV, "table")}
    assert not check_functions(backend, *backend.qkv(rows, keys), **arguments).grad_table.any()


CAPTURES = {
    "scalar": ((), lambda t, s, b, h, i, j: s * t.w),
    "by head": ((2,), lambda t, s, b, h, i, j: s * t.w[h]),
    "by row": ((2, 40), lambda t, s, b, h, i, j: s * t.w[b, i]),
    "by key": ((75,), lambda t, s, b, h, i, j: s + t.w[j]),
    "by score": ((2, 2, 40, 75), lambda t, s, b, h, i, j: s + t.w[b, h, i, j]),
    "from the end": ((2, 114), lambda t, s, b, h, i, j: s + t.w[-1 - h, j - i]),
    "twice": ((75, 2), lambda t, s, b, h, i, j: s * t.w[i, 0] + t.w[j, 1] * t.w[i, -1]),
    "instead of the score": ((75,), lambda t, s, b, h, i, j: t.w[j]),
    "only compared": ((75,), lambda t, s, b, h, i, j: torch.where(t.w[j] > 0, s, -s)),
}


@pytest.fixture(params=["default", "deterministic"])
def either_order(request):
    torch.use_deterministic_algorithms(request.param == "deterministic")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", CAPTURES)
def test_gradients_of_captures(backend, name, either_order):
    shape, score_mod = CAPTURES[name]
    strided = randn(*shape, 2)[..., 1]
    arguments = {"score_mod": score_mod, "captures": {"w": strided}, "wrt": (*QKV, "w")}
    check_functions(backend, *backend.qkv(40, 75, batch=2), **arguments, causal=True)


@pytest.mark.parametrize("stored", [F16, BF16, F64], ids=str)
def test_gradients_of_captures_in_other_dtypes(backend, stored, either_order):
    arguments = {"captures": {"w": randn(9, dtype=stored)}, "mask": randn(30), "wrt": ("w", "mask")}
    inputs = backend.qkv(20, 30)
    check_functions(
        backend, *inputs, score_mod=lambda t, s, b, h, i, j: s + t.w[j % 9], **arguments
    )


def test_a_capture_learns_when_nothing_else_does(backend):
    check_functions(backend, *backend.qkv(3, 50), **learned(2), wrt=("table",))


@pytest.mark.gpu
def test_a_captured_graph_follows_the_blocks_the_mask_and_the_captures(backend):
    inputs = list(map(backend.place, backend.qkv(1, 1024, 64)))
    table, mask = backend.place(randn(1024)), backend.place(torch.arange(1024) < 600)
    states = backend.place(torch.full((1, 1, 1, 8), PARTIAL))
    blocks = block_mask(states, lambda b, h, i, j: j % 3 > 0, (128, 128), (1, 1024))

    def step():
        return sdpa.attention(
            *inputs, mask=mask, block_mask=blocks, score_mod=lambda s, b, h, i, j: s + table[j]
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    table.neg_(), mask.logical_not_(), blocks.kv_num_blocks.sub_(1)
    graph.replay()
    assert_close(captured, step())


def hiding_the_future(backend, how, rows, keys):
    """Options with which row `i` sees no key after `i`."""
    shown = backend.place(torch.ones(rows, keys, dtype=torch.bool).tril())
    if how == "block mask":
        states = backend.place(torch.full((1, 1, 1, 1), PARTIAL))
        blocks = block_mask(states, lambda b, h, i, j: j <= i, (128, 128), (rows, keys))
        return {"block_mask": blocks}
    if how == "window":
        return {"causal": True, "align": "top_left"}
    return {"mask": shown if how == "boolean" else torch.where(shown, 0.0, -math.inf)}


@pytest.mark.parametrize("how", ["block mask", "window", "boolean", "additive"])
def test_faults_and_bad_slopes_do_nothing_at_hidden_scores_or_in_padding(backend, how):
    rows, keys = 37, 45
    given = [*backend.qkv(rows, keys, dtype=F32), randn(rows)]

    def results(distance):
        *inputs, table = leaves = [leaf(backend.place(each)) for each in given]

        def score_mod(score, b, h, i, j):
            back = distance(i, j)
            scaled = score * (back + 1).log() * table[i] + (rows - i).log() * score.tanh()
            return scaled + table[torch.where(back < 0, 10**12, back)] + 7 // (back + 1)

        out = sdpa.attention(
            *inputs, score_mod=score_mod, **hiding_the_future(backend, how, rows, keys)
        )
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    harmless = results(lambda i, j: (i - j).abs() % rows)
    for got, want in zip(results(lambda i, j: i - j), harmless, strict=True):
        assert want.isfinite().all()
        assert_close(got, want)


FAULTS = {
    "past the end": lambda table, bad: table[bad * 8],
    "before the start": lambda table, bad: table[bad * -9],
    "beyond 32 bits": lambda table, bad: table[bad << 32],
    "division by zero": lambda table, bad: 5 // (1 - bad),
    "remainder of zero": lambda table, bad: 5 % (1 - bad),
}


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("where", ["score_mod", "mask_mod"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_at_a_visible_score_raises_or_spoils_only_its_row(backend, name, where, rows):
    table = backend.place(randn(8))

    def value(i, j):
        return FAULTS[name](table, ((i == 2) & (j == 5)).long())

    states = backend.place(torch.full((1, 1, 1, 1), PARTIAL))
    blocks = block_mask(states, lambda b, h, i, j: value(i, j) < 100, (64, 64), (rows, 30))
    options = {"block_mask": blocks}
    if where == "score_mod":
        options = {"score_mod": lambda score, b, h, i, j: score + value(i, j)}
    inputs = list(map(backend.place, backend.qkv(rows, 30)))
    if backend.name == "triton":
        is_nan = sdpa.attention(*inputs, **options).isnan().cpu()
        assert torch.equal(is_nan, (torch.arange(rows) == 2)[:, None].expand_as(is_nan))
    else:
        with pytest.raises(RuntimeError, match="out of range, or divided an integer by zero"):
            sdpa.attention(*inputs, **options)


def test_a_full_block_has_no_fault_of_its_mask(backend):
    empty, states = backend.place(torch.zeros(0)), backend.place(torch.full((1, 1, 1, 1), FULL))
    blocks = block_mask(states, lambda b, h, i, j: empty[j] > 0, (64, 64), (20, 30))
    inputs = list(map(backend.place, backend.qkv(20, 30)))
    assert_close(sdpa.attention(*inputs, block_mask=blocks), sdpa.attention(*inputs))
