"""The last resort: the formula, on any device."""

from sdpa._backends.base import Backend
from sdpa._core.dropout import ensure_seed
from sdpa._core.formula import FORMULA_OPTIONS, reference_attention
from sdpa._core.problem import Problem, Result


class ReferenceBackend(Backend):
    def limit(self, problem: Problem, is_forced: bool) -> str | None:
        return "takes no nested tensors" if problem.is_nested() else None

    def run(self, problem: Problem) -> Result:
        if problem.dropout_p:
            ensure_seed(problem)
        out, lse = reference_attention(problem)
        return out, lse if problem.return_lse else None


REFERENCE = ReferenceBackend("reference", FORMULA_OPTIONS)
