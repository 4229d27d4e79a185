"""Any derivative of attention, described as a function from operands to results.

Attention itself takes a problem's variables, and gives `out` and the LSE. Each step then makes a
new function from the last, and appends some *directions* to its operands:

- A reverse step takes a cotangent for each result, and gives a gradient for each operand.
- A forward step takes a tangent for each operand, and gives a tangent for each result.

So every operand and result is shaped like a variable, `out` or the LSE. That is its *role*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa._core.layout import empty_in_order_of
from sdpa._core.options import DIFFERENTIABLE
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.programs.format import arithmetic_dtype

REVERSE, FORWARD = "r", "f"
# The name of an argument, one of these two, or the number of a captured tensor.
Role = str | int
OUT, LSE = "out", "lse"
# None is zero, or an option that is not given.
Tensors = Sequence[Tensor | None]


class Roles(NamedTuple):
    operands: list[Role]
    results: list[Role]


def roles_of(problem: Problem, modes: str) -> Roles:
    operands: list[Role] = [*DIFFERENTIABLE, *range(len(problem.captures()))]
    results: list[Role] = [OUT, LSE]
    for mode in modes:
        if mode == REVERSE:
            operands, results = operands + results, operands
        else:
            operands = operands * 2
    return Roles(operands, results)


def shape_of(problem: Problem, role: Role) -> tuple[int, ...]:
    if role in (OUT, LSE):
        return (*problem.query.shape[:3], *(problem.value.shape[3:] if role == OUT else ()))
    return tuple(model_of(problem, role).shape)


def model_of(problem: Problem, role: Role) -> Tensor:
    """The tensor whose memory order a result of this role takes."""
    if isinstance(role, int):
        return problem.captures()[role]
    return problem.query if role in (OUT, LSE) else getattr(problem, role)


def new_result(problem: Problem, role: Role, dtype: torch.dtype | None = None) -> Tensor:
    """Laid out as the kernels' results are."""
    model, shape = model_of(problem, role), shape_of(problem, role)
    if role in ("query", "key", "value", OUT):
        return empty_in_order_of(model, shape, dtype or problem.result_dtype())
    wide = accumulation_dtype(problem.query.dtype)
    return model.new_empty(
        shape, dtype=dtype or (arithmetic_dtype(model.dtype) if isinstance(role, int) else wide)
    )


@dataclass(slots=True, eq=False)
class Derivative:
    problem: Problem
    modes: str  # A letter for each step, from the first.
    directions: Tensors
    wanted: Sequence[bool]  # For each result. The others are left out.

    def operands(self) -> Tensors:
        return *self.problem.variables(), *self.directions

    def wanted_roles(self) -> list[Role]:
        results = roles_of(self.problem, self.modes).results
        return [role for role, is_wanted in zip(results, self.wanted, strict=True) if is_wanted]

    def spread(self, values: Tensors) -> list[Tensor | None]:
        """From one value for each wanted result to one for each result."""
        remaining = iter(values)
        return [next(remaining) if is_wanted else None for is_wanted in self.wanted]

    def reverse(self, cotangents: Tensors, wanted: Sequence[bool]) -> "Derivative":
        directions = *self.directions, *self.spread(cotangents)
        return Derivative(self.problem, self.modes + REVERSE, directions, wanted)

    def forward(self, tangents: Tensors) -> "Derivative":
        directions = *self.directions, *tangents
        return Derivative(self.problem, self.modes + FORWARD, directions, self.wanted)


def name_of(modes: str) -> str:
    names = {"r": "gradient", "f": "tangent", "ff": "tangent of a tangent"}
    return names.get(modes, "second derivative" if len(modes) == 2 else "higher derivative")
