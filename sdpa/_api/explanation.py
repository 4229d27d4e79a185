"""`sdpa.explain`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sdpa._api.dense import attention_problem, check_option_names
from sdpa._core.transforms import needs_formula
from sdpa._dispatch.forcing import forced_name
from sdpa._dispatch.plan import NEEDS_FORMULA, plan
from sdpa._dispatch.ranking import PREFERENCE


@dataclass(frozen=True)
class Explanation:
    """The `backend` that serves a call, and by name the `reasons` why each other does not."""

    backend: str
    reasons: dict[str, str]

    def __str__(self) -> str:
        passed_over = [f"  {name}: {reason}" for name, reason in self.reasons.items()]
        return "\n".join([f"backend: {self.backend}", *passed_over])


def explain(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Explanation:
    """Says which backend would serve this `attention` call, and why no other. Runs no kernel."""
    check_option_names(options)
    planned = plan(attention_problem(query, key, value, **options))
    chosen, problem, forced = planned.backend, planned.folded.problem, forced_name()
    if needs_formula(problem):
        outranked = f"is not used under {NEEDS_FORMULA}"
    else:
        outranked = f"could serve, but {chosen.name} is {'forced' if forced else 'preferred'}"
    reasons = {
        each.name: each.why_not(problem, each.name == forced) or outranked
        for each in PREFERENCE
        if each is not chosen
    }
    return Explanation(chosen.name, reasons)
