"""`sdpa.explain`."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sdpa._api.dense import attention_problem, check_option_names
from sdpa._backends.base import Backend
from sdpa._backends.kernel import KernelBackend
from sdpa._core.derivative import name_of
from sdpa._core.problem import Problem
from sdpa._dispatch.forcing import forced_name
from sdpa._dispatch.plan import plan, why_not_differentiable
from sdpa._dispatch.ranking import PREFERENCE
from sdpa._ops.derivative import IN_BLOCKS


@dataclass(frozen=True)
class Explanation:
    """The `backend` that serves a call, and by name the `reasons` why each other does not.

    If that backend has kernels, `derivatives` says what computes each kind of derivative.
    """

    backend: str
    reasons: dict[str, str]
    derivatives: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"backend: {self.backend}"]
        lines += [f"  {name}: {reason}" for name, reason in self.reasons.items()]
        unfused = [kind for kind, way in self.derivatives.items() if way == IN_BLOCKS]
        if unfused:
            lines.append(f"from {IN_BLOCKS}: {', '.join(unfused)}")
        return "\n".join(lines)


def explain(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Explanation:
    """Says which backend would serve this `attention` call, and why no other. Runs no kernel."""
    check_option_names(options)
    planned = plan(attention_problem(query, key, value, **options))
    chosen, problem, forced = planned.backend, planned.folded.problem, forced_name()
    outranked = f"could serve, but {chosen.name} is {'forced' if forced else 'preferred'}"
    reasons = {
        each.name: each.why_not(problem, each.name == forced)
        or why_not_differentiable(each, problem)
        or outranked
        for each in PREFERENCE
        if each is not chosen
    }
    return Explanation(chosen.name, reasons, _derivatives(chosen, problem))


def _derivatives(backend: Backend, problem: Problem) -> dict[str, str]:
    if not isinstance(backend, KernelBackend):
        return {}
    operators = backend.operators_for(problem)
    learned = [each is not None and each.requires_grad for each in problem.variables()]
    return {
        name_of(modes): "kernels" if operators.has_kernel(problem, modes, learned) else IN_BLOCKS
        for modes in ("r", "f", "rr", "ff", "rrr")
    }
