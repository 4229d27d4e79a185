"""From a caller's problem to the form that the operators take. All of it is differentiable."""

import torch

from sdpa._core.autocast import autocast_dtype, cast_inputs
from sdpa._core.binding import bind_functions
from sdpa._core.checks import check_inputs, check_options
from sdpa._core.folding import Folded, Whole, fold
from sdpa._core.problem import Problem, accumulation_dtype, default_scale

# Float32 arithmetic breaks down beyond this cap and its inverse, which act like any more extreme.
_LARGEST_CAP = 2.0**100


def normalise(problem: Problem, may_split: bool = True) -> Folded:
    """Casts, checks and completes `problem` in place, and folds it to four dimensions.

    If `may_split`, a problem is cut along its batch where folding would copy a broadcast.
    """
    dtype = autocast_dtype(problem.query)
    if dtype is not None:
        cast_inputs(problem, dtype)
    if torch.are_deterministic_algorithms_enabled():
        problem.deterministic = True
    if problem.is_nested():
        return Whole(problem, None)  # They have no shape to check until they are packed.

    lead = check_inputs(problem)
    check_options(problem, lead)
    if problem.scale is None:
        problem.scale = default_scale(problem.query)
    if problem.softcap and not 1 / _LARGEST_CAP <= problem.softcap <= _LARGEST_CAP:
        problem.softcap = _LARGEST_CAP if problem.softcap > 1 else 1 / _LARGEST_CAP
    if problem.alibi_slopes is not None:
        slopes = problem.alibi_slopes.to(accumulation_dtype(problem.query.dtype))
        problem.alibi_slopes = slopes if slopes.dim() == 2 else slopes[None]
    if problem.sinks is not None:
        problem.sinks = problem.sinks.to(accumulation_dtype(problem.query.dtype))
    if problem.key_scales is not None and problem.value_scales is not None:
        problem.key_scales = problem.key_scales.expand(problem.key.shape[:-1])
        problem.value_scales = problem.value_scales.expand(problem.value.shape[:-1])
    if problem.mask is not None and problem.mask.dim() < 4:
        problem.mask = problem.mask[(None,) * (4 - problem.mask.dim())]
    if problem.score_mod is None and problem.block_mask is None:
        return Whole(problem, None) if lead is None else fold(problem, lead, may_split)
    # Functions count batch entries, which a split would number anew.
    folded = Whole(problem, None) if lead is None else fold(problem, lead, False)
    bind_functions(problem)
    return folded
