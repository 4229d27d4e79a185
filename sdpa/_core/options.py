"""The operators' arguments, each declared once. docs/ops.md gives their meaning.

The schemas, the C++ reader and its range checks, and the lists for autograd, vmap, DTensor and the
ranks all come from this table. gen/ runs this file before anything is built, so it imports only
the standard library.
"""

import math
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

UNBOUNDED = -1
_FARTHEST = 2**48  # No sum of a few positions overflows.
_COUNT, _SIDE = (0, _FARTHEST), (UNBOUNDED, 2**63 - 1)


class Option(NamedTuple):
    name: str
    type: str  # As a schema spells it.
    default: Any
    axes: tuple[str, ...]  # Of a tensor.
    is_differentiable: bool
    bounds: tuple[float, float] | None  # Of a number, inclusive.
    is_per_rank: bool  # Otherwise the ranks of a distributed call must agree on it.

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")

    def is_given(self, value: Any) -> bool:
        return value is not None if self.default is None else value != self.default

    def declaration(self) -> str:
        default = "" if self.default is MISSING else f"={self.default}"
        return f"{self.type} {self.name}{default}"


def _number(
    type: str, default: Any, bounds: tuple[float, float] | None = None, per_rank: bool = False
) -> Any:
    row = type, default, (), False, bounds, per_rank
    return field(default=None if default is MISSING else default, metadata={"row": row})


def _tensor(axes: str, default: Any = None, grad: bool = False, per_rank: bool = False) -> Any:
    type = "Tensor" if default is MISSING else "Tensor?"
    row = type, default, tuple(axes.split()), grad, None, per_rank
    return field(default=default, metadata={"row": row})


@dataclass(slots=True, eq=False)
class Arguments:
    """In the schema's order. Exported programs store that, so only append, with a default."""

    query: "Tensor" = _tensor("batch heads rows dim", MISSING, grad=True)
    key: "Tensor" = _tensor("batch heads keys dim", MISSING, grad=True)
    value: "Tensor" = _tensor("batch heads keys value_dim", MISSING, grad=True)
    scale: float | None = _number("float", MISSING)
    mask: "Tensor | None" = _tensor("batch heads rows keys", grad=True)
    window_left: int = _number("SymInt", UNBOUNDED, _SIDE)
    window_right: int = _number("SymInt", UNBOUNDED, _SIDE)
    bottom_right: bool = _number("bool", False)
    diagonal: int = _number("SymInt", 0, (-_FARTHEST, _FARTHEST))
    softcap: float = _number("float", 0.0, (0, math.inf))
    alibi_slopes: "Tensor | None" = _tensor("batch heads", grad=True)
    sinks: "Tensor | None" = _tensor("heads", grad=True)
    dropout_p: float = _number("float", 0.0, (0, 1))
    seed: "Tensor | None" = _tensor("", per_rank=True)
    batch_offset: int = _number("SymInt", 0, _COUNT)
    head_offset: int = _number("SymInt", 0, _COUNT)
    row_offset: int = _number("SymInt", 0, _COUNT)
    key_offset: int = _number("SymInt", 0, _COUNT)
    cu_seqlens_q: "Tensor | None" = _tensor("offsets")
    cu_seqlens_k: "Tensor | None" = _tensor("offsets")
    max_rows: int = _number("SymInt", 0, _COUNT)
    max_keys: int = _number("SymInt", 0, _COUNT)
    key_starts: "Tensor | None" = _tensor("sequences")
    key_ends: "Tensor | None" = _tensor("sequences", per_rank=True)
    cache_index: "Tensor | None" = _tensor("sequences")
    block_table: "Tensor | None" = _tensor("sequences pages")
    num_splits: int = _number("int", 0, (0, 2**31 - 1), per_rank=True)
    wide_results: bool = _number("bool", False, per_rank=True)
    deterministic: bool = _number("bool", False, per_rank=True)
    for_backward: bool = _number("bool", False, per_rank=True)
    key_scales: "Tensor | None" = _tensor("batch heads keys")
    value_scales: "Tensor | None" = _tensor("batch heads keys")


ARGUMENTS = tuple(Option(each.name, *each.metadata["row"]) for each in fields(Arguments))
NAMES = tuple(each.name for each in ARGUMENTS)
OPTIONS = tuple(each for each in ARGUMENTS if each.default is not MISSING)
TENSORS = tuple(each for each in ARGUMENTS if each.is_tensor)
# What the backward operator has results for. It is released, so it cannot gain one.
BACKWARD_RESULTS = ("query", "key", "value", "mask", "sinks")
# In the order in which the other operators take tangents and give gradients.
DIFFERENTIABLE = tuple(
    dict.fromkeys([*BACKWARD_RESULTS, *[each.name for each in ARGUMENTS if each.is_differentiable]])
)
# The int32 tensors that place sequences in the inputs.
SEQUENCE_TABLES = tuple(each for each in TENSORS if {"offsets", "sequences"} & set(each.axes))

# Backends list their options in these groups. A new option joins none until all of them take it.
WINDOW = ("window_left", "window_right", "bottom_right", "diagonal")
DROPOUT = ("dropout_p", "seed", "batch_offset", "head_offset", "row_offset", "key_offset")
SEQUENCES = (
    *("cu_seqlens_q", "cu_seqlens_k", "max_rows", "max_keys"),
    *("key_starts", "key_ends", "cache_index", "block_table"),
)
SCALES = ("key_scales", "value_scales")
HINTS = ("num_splits", "deterministic", "for_backward")

# What the backward operator takes before ARGUMENTS.
BACKWARD_ONLY = (
    *("Tensor grad_out", "Tensor? grad_lse", "Tensor out", "Tensor row_max", "Tensor row_sum"),
    "bool needs_mask_grad",
)

# What the tangent operator takes before ARGUMENTS, and the backward tangent operator does.
_TANGENTS = tuple(f"Tensor? tangent_{name}" for name in DIFFERENTIABLE)
TANGENT_ONLY = ("Tensor out", *_TANGENTS)
BACKWARD_TANGENT_ONLY = (
    *(*BACKWARD_ONLY, "Tensor? tangent_grad_out", "Tensor? tangent_grad_lse"),
    *("Tensor tangent_out", "Tensor tangent_lse", *_TANGENTS),
)

# What the flex operators take before all else. `Functions` holds them.
FUNCTIONS = (
    *("int[] score_program", "int[] mask_program", "SymInt[] integers", "Tensor[] captures"),
    *("Tensor? kv_num_blocks", "Tensor? kv_indices"),
    *("Tensor? full_kv_num_blocks", "Tensor? full_kv_indices"),
    *("SymInt block_rows", "SymInt block_keys"),
)


def with_axis(axis: str) -> dict[str, int]:
    """The tensors that have `axis`, and which of their dimensions it is."""
    return {each.name: each.axes.index(axis) for each in TENSORS if axis in each.axes}


def forward_schema(*prefix: str) -> str:
    return _schema(prefix, ["out", "row_max", "row_sum"])


def backward_schema(*prefix: str) -> str:
    return _schema((*prefix, *BACKWARD_ONLY), [f"grad_{name}" for name in BACKWARD_RESULTS])


def backward_with_slopes_schema() -> str:
    return _schema(BACKWARD_ONLY, [f"grad_{name}" for name in DIFFERENTIABLE])


def tangent_schema() -> str:
    return _schema(TANGENT_ONLY, ["tangent_out", "tangent_lse", "row_max", "row_sum"])


def backward_tangent_schema() -> str:
    return _schema(BACKWARD_TANGENT_ONLY, [f"tangent_grad_{name}" for name in DIFFERENTIABLE])


def flex_forward_schema() -> str:
    return forward_schema(*FUNCTIONS)


def flex_backward_schema() -> str:
    """It returns the gradients of BACKWARD_RESULTS, and then one for each capture."""
    return f"{_arguments((*FUNCTIONS, 'int[] gradient_program', *BACKWARD_ONLY))} -> Tensor[]"


def derivative_schema() -> str:
    own = "str kernels", "str modes", "bool[] wanted", "Tensor?[] directions"
    softmax = "Tensor out", "Tensor row_max", "Tensor row_sum"
    return f"{_arguments((*own, *softmax, *FUNCTIONS))} -> Tensor[]"


def _schema(prefix: tuple[str, ...], results: list[str]) -> str:
    return f"{_arguments(prefix)} -> ({', '.join([f'Tensor {name}' for name in results])})"


def _arguments(prefix: tuple[str, ...]) -> str:
    return f"({', '.join([*prefix, *[each.declaration() for each in ARGUMENTS]])})"
