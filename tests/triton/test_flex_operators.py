"""Direct calls of the operators that take programs, and how those are translated."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpreterBuilder

import sdpa
from sdpa._backends.triton import TRITON
from sdpa._core.functions import Functions
from sdpa._core.problem import Problem
from sdpa._core.programs.builder import Operands
from sdpa._core.programs.derivative import gradient_program
from sdpa._core.programs.format import Op
from sdpa._core.programs.tracing import trace_mask, trace_score
from sdpa._kernels import launch, variants
from sdpa._ops.checks import check_functions
from tests.support.compare import F16, F32, assert_close, leaf, randn
from tests.support.imagined_gpu import A100, H100, imagined_gpu
from tests.support.inputs import qkv
from tests.support.operators import SCALE
from tests.support.sequence_oracle import int32

FORWARD, BACKWARD = TRITON.flex_operators.forward, TRITON.flex_operators.backward


def valid_arguments(table):
    operands = Operands(table.device)
    functions = Functions(
        score_program=trace_score(lambda s, b, h, i, j: s + table[j], F32, operands),
        mask_program=trace_mask(lambda b, h, i, j: j <= i + 2, operands),
        captures=operands.captures,
        kv_num_blocks=int32([[[1, 2]]]),
        kv_indices=int32([[[[0, 1], [1, 0]]]]),
        block_rows=4,
        block_keys=4,
    )
    inputs = dict(zip(("query", "key", "value"), qkv(5, 7), strict=True))
    return functions._asdict() | inputs | {"scale": SCALE}


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def test_schemas_are_those_of_the_cpu_operators():
    for ours, name in ((FORWARD, "flex_forward"), (BACKWARD, "flex_backward")):
        model = str(getattr(torch.ops.sdpa, name).default._schema)
        assert str(ours._schema) == model.replace(name, f"triton_{name}")


@pytest.mark.slow
def test_fakes_and_autograd_agree_with_the_kernels(launches):
    arguments = valid_arguments(leaf(randn(7)))
    arguments["query"] = leaf(arguments["query"])
    torch.library.opcheck(FORWARD, tuple(arguments.values()))


REFUSALS = {
    "format version 9": lambda given: {"score_program": [9, *given["score_program"][1:]]},
    "score_program is cut short": lambda given: {"score_program": given["score_program"][:-1]},
    "mask_program is malformed": lambda given: {"mask_program": given["score_program"]},
    "score_program is malformed": lambda given: {"captures": []},
    "captures must": lambda given: {"captures": [torch.zeros(7, dtype=torch.complex64)]},
    "captures needs 28 bytes": lambda given: {"captures": [freed(randn(7))]},
    "mask_program, kv_num_blocks and": lambda given: {"mask_program": []},
    "and kv_indices must be given": lambda given: {"kv_indices": None},
    "kv_num_blocks must have shape": lambda given: {"block_rows": 2},
    "kv_indices must be int32": lambda given: {"kv_indices": given["kv_indices"].long()},
    "kv_indices needs 16 bytes": lambda given: {"kv_indices": freed(given["kv_indices"])},
    "full_kv_indices must be given": lambda given: {"full_kv_indices": given["kv_indices"]},
    "block_keys must be between": lambda given: {"block_keys": 0},
    "cannot be combined with sequence": lambda given: {"key_ends": int32([3])},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_functions_are_refused_before_any_launch(message, launches):
    arguments = valid_arguments(randn(7))
    with pytest.raises(RuntimeError, match=message):
        FORWARD(**arguments | REFUSALS[message](arguments))
    assert not launches


def test_backward_needs_a_gradient_program(launches):
    like_out, per_row = torch.zeros(1, 2, 5, 16), torch.zeros(1, 2, 5)
    saved = {"grad_out": like_out, "out": like_out, "row_max": per_row, "row_sum": per_row}
    saved |= {"grad_lse": None, "needs_mask_grad": False, "gradient_program": []}
    with pytest.raises(RuntimeError, match="gradient_program must be given together"):
        BACKWARD(**saved | valid_arguments(randn(7)))
    assert not launches


def test_bad_entries_of_block_lists_are_passed_over(launches):
    arguments = valid_arguments(randn(7))
    wild = {"kv_num_blocks": int32([[[2**31 - 1, -5]]])}
    wild["kv_indices"] = int32([[[[-1, 0, 2, 2**31 - 1, 0], [0, 1, 0, 1, 0]]]])
    tame = {"kv_num_blocks": int32([[[1, 0]]])}
    assert all(map(torch.equal, FORWARD(**arguments | wild), FORWARD(**arguments | tame)))


def test_a_load_stays_inside_its_tensor_when_the_program_has_no_fault(launches):
    arguments = valid_arguments(randn(2))  # The interpreter checks every address.
    version, result, _, *instructions = arguments["score_program"]
    out, _, _ = FORWARD(**arguments | {"score_program": [version, result, -1, *instructions]})
    assert out.isfinite().all()


def test_the_host_reads_no_tensor(monkeypatch):
    """That would wait for the GPU, and break a graph's capture. Meta tensors refuse to be read."""
    launched = []
    monkeypatch.setattr(
        variants, "launch", lambda kernel, *_, **__: launched.append(kernel.__name__)
    )
    given = tree_map_only(torch.Tensor, lambda each: each.to("meta"), valid_arguments(randn(7)))
    functions = Functions(*[given.pop(name) for name in Functions._fields])
    mask = torch.empty(1, 1, 5, 7, device="meta")
    problem = Problem(**given, mask=mask, deterministic=True, functions=functions)
    programs = check_functions(problem)
    programs = programs._replace(gradient=gradient_program(programs.score, frozenset([0])))

    saved = launch.forward(problem, programs, A100)
    launch.backward(saved[0], None, saved, True, problem, programs, A100)
    assert launched[2::3] == ["decode", "query_gradients", "query_gradients", "key_gradients"]


def test_a_call_with_functions_is_not_left_to_cudnn():
    inputs = qkv(64, 64, 64, F16)
    with imagined_gpu(TRITON, H100, cudnn=True):
        plain = Problem(*inputs, SCALE)
        assert "cuDNN" in TRITON.why_not(plain)
        assert TRITON.why_not(replace(plain, score_mod=lambda s, b, h, i, j: s * 2)) is None


def test_symbolic_integers_are_read_from_the_call(launches):
    arguments = valid_arguments(randn(7))
    constant = trace_mask(lambda b, h, i, j: j <= i + 2, Operands("cpu"))
    at = 3 + 5 * constant[3::5].index(Op.CONSTANT)
    symbolic = [*constant[:at], Op.INTEGER, constant[at + 1], 1, *constant[at + 3 :]]
    got = FORWARD(**arguments | {"mask_program": symbolic, "integers": [-9, 2]})
    assert all(map(torch.equal, got, FORWARD(**arguments)))


def test_offsets_into_a_capture_pass_32_bits(launches):
    stride = 2**30 + 64  # Only the pages that hold the three elements are ever touched.
    spread = torch.empty(2 * stride + 1, dtype=torch.int8)[::stride]
    spread.copy_(torch.tensor([1, -2, 3]))
    inputs = qkv(2, 3)
    got = sdpa.attention(*inputs, score_mod=lambda s, b, h, i, j: s + spread[j])
    assert_close(got, sdpa.attention(*inputs, mask=spread.float()))


def test_a_function_may_have_more_numbers_than_are_passed(launches):
    inputs, steps = qkv(2, 100), [0.1 + n / 100 for n in range(100)]

    def staircase(score, b, h, i, j):
        return score + sum(step * (j == n) for n, step in enumerate(steps))

    got = sdpa.attention(*inputs, score_mod=staircase)
    assert_close(got, sdpa.attention(*inputs, mask=torch.tensor(steps)))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def gradient_of_table(inputs, upstream):
    table = leaf(torch.linspace(-1, 1, 5))
    out = sdpa.attention(
        *inputs, score_mod=lambda s, b, h, i, j: s + table[(i + j) % 4 * b + 1 - b]
    )
    return torch.autograd.grad(out, table, upstream)[0]


def test_a_repeatable_gradient_ignores_the_order_of_programs(launches, deterministic, monkeypatch):
    inputs, upstream = qkv(40, 50, batch=2), randn(2, 2, 40, 16)

    def in_both_orders():
        with monkeypatch.context() as patches:
            patches.setattr(
                InterpreterBuilder,
                "set_grid_idx",
                lambda self, x, y, z: setattr(self, "grid_idx", (self.grid_dim[0] - 1 - x, y, z)),
            )
            backwards = gradient_of_table(inputs, upstream)
        return backwards, gradient_of_table(inputs, upstream)

    assert torch.equal(*in_both_orders())
    torch.use_deterministic_algorithms(False)
    assert not torch.equal(*in_both_orders())


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_a_repeatable_gradient_has_any_magnitude(size, launches, deterministic):
    inputs, upstream = qkv(9, 20, batch=2), randn(2, 2, 9, 16)
    got = gradient_of_table(inputs, upstream * size) / size
    assert_close(got, gradient_of_table(inputs, upstream))


def test_a_repeatable_gradient_keeps_an_overflow_visible(launches, deterministic):
    inputs, upstream = qkv(9, 20, batch=2), randn(2, 2, 9, 16)
    upstream[0, 0, 0, 0] = math.inf  # This batch entry reads only element 1.
    is_finite = gradient_of_table(inputs, upstream).isfinite()
    assert is_finite.tolist() == [True, False, True, True, True]
