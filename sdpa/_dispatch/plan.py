"""Takes a problem to the backend that serves it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from sdpa._backends.base import Backend, KernelBackend
from sdpa._backends.cpu import CPU
from sdpa._backends.pytorch import TORCH
from sdpa._backends.reference import REFERENCE
from sdpa._core.checks import Shape
from sdpa._core.normalise import normalise, unfold
from sdpa._core.problem import Problem, Result
from sdpa._core.transforms import needs_formula
from sdpa._dispatch import tally
from sdpa._dispatch.forcing import force, forced_name

T = TypeVar("T")

# Unless one is forced, the first of these that can serve a problem does.
PREFERENCE: list[Backend] = [CPU, TORCH, REFERENCE]
BACKENDS: dict[str, Backend] = {each.name: each for each in PREFERENCE}
_NEEDS_FORMULA = "forward-mode AD or torch.func transforms other than vmap"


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


def run_on(chosen: Backend, problem: Problem, lead: Shape | None) -> Result:
    result = observed(chosen.run, chosen, problem)
    return result if lead is None else unfold(result, lead)


def observed(run: Callable[[Problem], T], chosen: Backend, problem: Problem, *labels: str) -> T:
    """`run(problem)`, shown to the tally and the profiler as a call of `chosen`."""
    if torch.compiler.is_dynamo_compiling():
        if tally.current is not None:
            tally.add_compiled(*kind_of_call(chosen, problem, *labels))
        return run(problem)
    if tally.current is None and not torch._C._autograd._profiler_enabled():
        return run(problem)
    kind = partial(kind_of_call, chosen, problem, *labels)
    # Unlike `record_function`, this is no operator, so no tracer records it.
    profiled = torch._C._profiler._RecordFunctionFast(f"sdpa::{chosen.name}")
    with tally.counting(kind, problem.query, problem.key), profiled:
        return run(problem)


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


def kind_of_call(chosen: Backend, problem: Problem, *labels: str) -> tally.Kind:
    description = ", ".join([tally.describe(problem), *labels])
    return tally.Kind(chosen.name, description, _why_fell_back(chosen, problem))


def _why_fell_back(chosen: Backend, problem: Problem) -> str:
    if forced_name() == chosen.name:
        return "forced"
    if isinstance(chosen, KernelBackend):
        return ""
    if needs_formula(problem):
        return f"no kernel runs under {_NEEDS_FORMULA}"
    # A GPU backend's word on a CPU call is no news.
    asked = [CPU, TORCH] if problem.query.is_cpu else PREFERENCE
    reasons = [(each.name, each.why_not(problem)) for each in asked]
    return "; ".join([f"{name} {reason}" for name, reason in reasons if reason is not None])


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
        outranked = f"is not used under {_NEEDS_FORMULA}"
    else:
        outranked = (
            f"could serve, but {chosen.name} is {'forced' if forced_name() else 'preferred'}"
        )
    others = [each for each in PREFERENCE if each is not chosen]
    return Explanation(chosen.name, {o.name: o.why_not(problem) or outranked for o in others})
