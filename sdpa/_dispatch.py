"""Takes a problem to the backend that serves it."""

from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass

from sdpa._backends.base import Backend
from sdpa._backends.cpu import CPU
from sdpa._backends.pytorch import TORCH
from sdpa._backends.reference import REFERENCE
from sdpa._checks import Shape
from sdpa._composite import normalise, unfold
from sdpa._forcing import force, forced_name
from sdpa._problem import Problem, Result
from sdpa._transforms import needs_formula

# Unless one is forced, the first of these that can serve a problem does.
PREFERENCE: list[Backend] = [CPU, TORCH, REFERENCE]
BACKENDS: dict[str, Backend] = {each.name: each for each in PREFERENCE}


def add_backend(new: Backend, *, automatic: bool = True) -> None:
    """Ranks `new` after the earlier kernel backends. If not `automatic`, it must be forced."""
    if new.name in BACKENDS:
        raise RuntimeError(f"a backend named {new.name!r} exists already")
    BACKENDS[new.name] = new
    if automatic:
        PREFERENCE.insert(PREFERENCE.index(TORCH), new)


def backend(name: str) -> AbstractContextManager[None]:
    """Within a `with` block, this thread's calls use the named backend, or raise if it cannot."""
    if not isinstance(name, str) or name not in BACKENDS:
        raise RuntimeError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    return force(name)


def attend(problem: Problem) -> Result:
    """Applies autocast, checks and normalises `problem` in place, and runs it.

    Returns `out`, and the differentiable `(..., heads, rows)` LSE if `problem.return_lse`.
    """
    lead = normalise(problem)
    return run_on(choose(problem), problem, lead)


def validate(problem: Problem) -> None:
    """Raises what `attend` would raise before its kernel, for callers that write to a cache first.

    The values in sequence tensors are left to the backend.
    """
    problem = copy(problem)
    normalise(problem)
    choose(problem)


def run_on(chosen: Backend, problem: Problem, lead: Shape | None) -> Result:
    result = chosen.run(problem)
    return result if lead is None else unfold(result, lead)


def choose(problem: Problem) -> Backend:
    """The backend for a normalised problem."""
    name = forced_name()
    candidates = PREFERENCE if name is None else [BACKENDS[name]]
    for candidate in candidates:
        if candidate.why_not(problem) is None:
            return REFERENCE if needs_formula(problem) and not problem.is_nested() else candidate
    reasons = "; ".join([f"{each.name} {each.why_not(problem)}" for each in candidates])
    subject = "no backend can" if name is None else "the forced backend cannot"
    raise RuntimeError(f"{subject} serve this call: {reasons}")


@dataclass(frozen=True)
class Explanation:
    """The `backend` that serves a call, and by name the `reasons` why each other does not."""

    backend: str
    reasons: dict[str, str]

    def __str__(self) -> str:
        passed_over = [f"  {name}: {reason}" for name, reason in self.reasons.items()]
        return "\n".join([f"backend: {self.backend}", *passed_over])


def explain_problem(problem: Problem) -> Explanation:
    normalise(problem)
    chosen = choose(problem)
    if needs_formula(problem):
        outranked = "is not used under forward-mode AD or torch.func transforms other than vmap"
    else:
        outranked = (
            f"could serve, but {chosen.name} is {'forced' if forced_name() else 'preferred'}"
        )
    others = [each for each in PREFERENCE if each is not chosen]
    return Explanation(chosen.name, {o.name: o.why_not(problem) or outranked for o in others})
