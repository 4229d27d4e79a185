"""Takes a problem to the backend that serves it."""

from sdpa._problem import Problem, Result


def validate(problem: Problem) -> None:
    """Raises what `attend` would raise before its kernel, for callers that write to a cache first.

    The values in sequence tensors are left to the backend.
    """
    raise NotImplementedError


def attend(problem: Problem) -> Result:
    """Applies autocast, checks and normalises `problem` in place, and runs it.

    Returns `out`, and the differentiable `(..., heads, rows)` LSE if `problem.return_lse`.
    """
    raise NotImplementedError
