"""Holds a direct call of an operator written in Python to the letter of docs/ops.md."""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa._core.binding import check_block_lists
from sdpa._core.checks import check_inputs, check_options, count_sequences
from sdpa._core.derivative import (
    FORWARD,
    OUT,
    REVERSE,
    Derivative,
    Role,
    Tensors,
    model_of,
    roles_of,
    shape_of,
)
from sdpa._core.functions import BLOCK_LISTS, LARGEST_BLOCK
from sdpa._core.options import DIFFERENTIABLE, OPTIONS, TENSORS
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.programs.format import DTYPES, Program
from sdpa._core.softmax import Upstream
from sdpa._ops.cache import check_like

_FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Programs(NamedTuple):
    score: Program | None = None
    mask: Program | None = None
    gradient: Program | None = None


def check_forward(problem: Problem) -> None:
    query = problem.query
    tensors = [
        (each, tensor) for each in TENSORS if (tensor := getattr(problem, each.name)) is not None
    ]
    for option, tensor in tensors:
        if option.axes and tensor.dim() != len(option.axes):
            raise RuntimeError(
                f"{option.name} must have {len(option.axes)} dimensions, got {tuple(tensor.shape)}"
            )
    if check_inputs(problem) is not None:
        shapes = [tuple(tensor.shape) for tensor in (query, problem.key, problem.value)]
        raise RuntimeError(
            "query, key and value must have one batch size, and head counts that divide the "
            f"query's, got {shapes}"
        )
    for option in OPTIONS:
        if option.bounds is not None:
            _check_between(option.name, getattr(problem, option.name), *option.bounds)
    check_options(problem, None)

    wide, heads = [accumulation_dtype(query.dtype)], query.shape[1]
    if problem.alibi_slopes is not None:
        sequences = 1 if len(problem.alibi_slopes) == 1 else count_sequences(problem)
        _check_tensor("alibi_slopes", problem.alibi_slopes, (sequences, heads), wide, query)
    if problem.sinks is not None:
        _check_tensor("sinks", problem.sinks, (heads,), wide, query)
    if problem.dropout_p:
        if problem.seed is None:
            raise RuntimeError(f"dropout_p is {problem.dropout_p}, which needs a seed")
        _check_tensor("seed", problem.seed, (1,) * problem.seed.dim(), [torch.int64], query)
    for option, tensor in tensors:
        _check_storage(option.name, tensor)


def check_backward(problem: Problem, upstream: Upstream, needs_mask_grad: bool) -> None:
    check_forward(problem)
    if problem.is_indirect():
        raise RuntimeError("attention through cache_index or block_table has no gradient")
    _check_has_no_scales(problem)
    if needs_mask_grad and (problem.mask is None or problem.mask.dtype == torch.bool):
        raise RuntimeError("needs_mask_grad needs a floating-point mask")
    query, (grad_out, grad_lse, out, row_max, row_sum) = problem.query, upstream
    rows, wide = tuple(query.shape[:3]), accumulation_dtype(query.dtype)
    for name, tensor in (("grad_out", grad_out), ("out", out)):
        _check_tensor(name, tensor, (*rows, problem.value.shape[3]), [query.dtype, wide], query)
    for name, per_row in (("row_max", row_max), ("row_sum", row_sum), ("grad_lse", grad_lse)):
        if per_row is not None:
            _check_tensor(name, per_row, rows, [wide], query)


def check_tangent(problem: Problem, out: Tensor, tangents: Tensors) -> None:
    check_forward(problem)
    _check_has_no_scales(problem)
    query, wide = problem.query, accumulation_dtype(problem.query.dtype)
    _check_tensor("out", out, shape_of(problem, OUT), [query.dtype, wide], query)
    for name, tangent in zip(DIFFERENTIABLE, tangents, strict=True):
        if tangent is not None:
            _check_is_variable(problem, name, f"tangent_{name}")
            shape = shape_of(problem, name)
            if name == "mask" and tangent.dim() == 4:  # It broadcasts by itself.
                full = zip((*query.shape[:3], problem.key.shape[2]), tangent.shape, strict=True)
                shape = tuple([1 if size == 1 else whole for whole, size in full])
            dtypes = [query.dtype, wide] if len(shape) == 4 else [wide]
            _check_tensor(f"tangent_{name}", tangent, shape, dtypes, query)


def check_derivative(derivative: Derivative) -> None:
    """What it adds to its problem."""
    problem, modes = derivative.problem, derivative.modes
    if not modes or not set(modes) <= {REVERSE, FORWARD}:
        raise RuntimeError(f"modes must be one or more of the letters r and f, got {modes!r}")
    operands, results = roles_of(problem, modes)
    roles = operands[len(problem.variables()) :]
    for name, expected in (("directions", roles), ("wanted", results)):
        count = len(getattr(derivative, name))
        if count != len(expected):
            raise RuntimeError(f"{name} must have {len(expected)} entries, got {count}")
    for role in derivative.wanted_roles():
        _check_is_variable(problem, role, "wanted")
    for role, direction in zip(roles, derivative.directions, strict=True):
        if direction is not None:
            _check_is_variable(problem, role, "directions")
            shape = shape_of(problem, role)
            check_like("directions", direction, shape, _FLOATS, problem.query.device)


def _check_has_no_scales(problem: Problem) -> None:
    if problem.has_scales():
        raise RuntimeError("no kernel has derivatives with 8-bit keys and values")


def _check_is_variable(problem: Problem, role: Role, subject: str) -> None:
    tensor = model_of(problem, role)
    if tensor is None or not tensor.is_floating_point():
        name = f"capture {role}" if isinstance(role, int) else role
        raise RuntimeError(f"{subject} needs a floating-point {name}")


def check_functions(problem: Problem, gradient_words: Sequence[int] | None = None) -> Programs:
    """Of a problem that is otherwise checked. Only a backward call has `gradient_words`."""
    functions, query = problem.functions, problem.query
    if functions is None:
        return Programs()
    if problem.has_sequences():
        raise RuntimeError(
            "programs cannot be combined with sequence offsets, lengths or a block table"
        )
    has_blocks = bool(functions.mask_program)
    if any(
        has_blocks == (each is None) for each in (functions.kv_num_blocks, functions.kv_indices)
    ):
        raise RuntimeError("mask_program, kv_num_blocks and kv_indices must be given together")
    if gradient_words is not None and bool(gradient_words) != bool(functions.score_program):
        raise RuntimeError("score_program and gradient_program must be given together")
    _check_between("block_rows", functions.block_rows, 1, LARGEST_BLOCK)
    _check_between("block_keys", functions.block_keys, 1, LARGEST_BLOCK)
    if has_blocks:
        check_block_lists(problem, functions)
    for name in BLOCK_LISTS:
        if (tensor := getattr(functions, name)) is not None:
            if not has_blocks:
                raise RuntimeError(f"{name} needs kv_num_blocks")
            _check_storage(name, tensor)
    for capture in functions.captures:
        _check_tensor("captures", capture, tuple(capture.shape), list(DTYPES), query)
    dtype = accumulation_dtype(query.dtype)
    return Programs(
        functions.read(functions.score_program, "score", dtype),
        functions.read(functions.mask_program, "mask", dtype),
        functions.read(gradient_words or (), "gradient", dtype),
    )


def _check_between(name: str, number: float, least: float, most: float) -> None:
    if not least <= number <= most:
        raise RuntimeError(f"{name} must be between {least} and {most}, got {number}")


def _check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: list[torch.dtype], query: Tensor
) -> None:
    check_like(name, tensor, shape, dtypes, query.device)
    _check_storage(name, tensor)


def bytes_needed(tensor: Tensor) -> int:
    """In the storage of a tensor that has elements."""
    strides = tensor.stride()
    last = int(tensor.storage_offset()) + sum(map(mul, tensor.shape, strides)) - sum(strides)
    return (last + 1) * tensor.element_size()


def _check_storage(name: str, tensor: Tensor) -> None:
    """Sharded training frees a parameter's storage and leaves its shape."""
    if tensor.numel() == 0:
        return
    needed, held = bytes_needed(tensor), tensor.untyped_storage().nbytes()
    if needed > held:
        raise RuntimeError(f"{name} needs {needed} bytes of storage, got {held}")
