"""The one way from a caller's problem to its results: normalise, choose a backend, run."""

from dataclasses import dataclass
from functools import partial

import torch

from sdpa._backends.base import Backend
from sdpa._backends.cpu import CPU
from sdpa._backends.kernel import KernelBackend
from sdpa._backends.pytorch import TORCH
from sdpa._backends.reference import REFERENCE
from sdpa._compat.levels import LEVELS
from sdpa._compat.modes import is_profiling, profiler_range
from sdpa._core import tally
from sdpa._core.folding import Folded
from sdpa._core.jagged import can_pack, pack
from sdpa._core.normalise import normalise
from sdpa._core.problem import Problem, Result, Run
from sdpa._core.transforms import outgrows_backward
from sdpa._dispatch.forcing import forced_name
from sdpa._dispatch.ranking import BACKENDS, PREFERENCE

_TRANSFORMS = "forward-mode AD or torch.func transforms other than vmap"


@dataclass(slots=True)
class Plan:
    """A call that can no longer be refused. A caller may act on that before it runs."""

    backend: Backend
    folded: Folded

    def run(self, instead: Run | None = None, *labels: str) -> Result:
        """The results in the caller's shape, shown to the tally and the profiler as one call.

        `instead` takes the place of the backend's `run`, and `labels` join the tally's line.
        """
        run = instead or self.backend.run
        if torch.compiler.is_dynamo_compiling():
            if tally.current is not None:
                tally.add_compiled(*self.kind(*labels))
            return self.folded.run(run)
        if tally.current is None and not is_profiling():
            return self.folded.run(run)
        problem = self.folded.problem
        counted = tally.counting(partial(self.kind, *labels), problem.query, problem.key)
        with counted, profiler_range(f"sdpa::{self.backend.name}"):
            return self.folded.run(run)

    def kind(self, *labels: str) -> tally.Kind:
        description = ", ".join([tally.describe(self.folded.problem), *labels])
        return tally.Kind(self.backend.name, description, self._why_fell_back())

    def _why_fell_back(self) -> str:
        problem = self.folded.problem
        if forced_name() == self.backend.name:
            return "forced"
        if isinstance(self.backend, KernelBackend):
            return ""
        # A GPU backend's word on a CPU call is no news.
        asked = [CPU, TORCH] if problem.query.is_cpu else PREFERENCE
        reasons = [
            (each.name, each.why_not(problem) or why_not_differentiable(each, problem))
            for each in asked
        ]
        return "; ".join([f"{name} {reason}" for name, reason in reasons if reason is not None])


def attend(problem: Problem) -> Result:
    """`out`, and the differentiable `(..., heads, rows)` LSE if `problem.return_lse`."""
    return plan(problem).run()


def plan(problem: Problem, may_split: bool = True) -> Plan:
    """Normalises `problem` in place and chooses its backend, or raises."""
    folded = normalise(problem, may_split)
    if problem.query.is_nested and can_pack(problem) and forced_name() != TORCH.name:
        jagged = pack(problem)
        normalise(jagged.problem)
        backend = _choose(jagged.problem)
        # Unless it is forced, the formula takes only what PyTorch cannot.
        if backend is not REFERENCE or forced_name() is not None or TORCH.why_not(problem):
            return Plan(backend, jagged)
    return Plan(_choose(folded.problem), folded)


def _choose(problem: Problem) -> Backend:
    name = forced_name()
    is_forced = name is not None
    candidates = PREFERENCE if name is None else [BACKENDS[name]]
    for candidate in candidates:
        if candidate.why_not(problem, is_forced) is None:
            return (
                _formula_for(problem) if why_not_differentiable(candidate, problem) else candidate
            )
    reasons = "; ".join([f"{each.name} {each.why_not(problem, is_forced)}" for each in candidates])
    subject = "the forced backend cannot" if is_forced else "no backend can"
    raise RuntimeError(f"{subject} serve this call: {reasons}")


def why_not_differentiable(backend: Backend, problem: Problem) -> str | None:
    """Why the formula stands in for a backend that takes the problem, even for a forced one."""
    if backend is REFERENCE or not outgrows_backward(problem):
        return None
    if not isinstance(backend, KernelBackend):
        return f"is not used under {_TRANSFORMS}"
    return None if LEVELS.why_not is None else f"is not used here: {LEVELS.why_not}"


def _formula_for(problem: Problem) -> Backend:
    if problem.is_nested():
        return TORCH
    reason = REFERENCE.why_not(problem)
    if reason is not None:
        raise RuntimeError(f"only the formula runs under {_TRANSFORMS}, and it {reason}")
    return REFERENCE
