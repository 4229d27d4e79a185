"""PyTorch's `flex_attention`, as a `Problem`."""

from collections.abc import Callable
from typing import Any

from sdpa._api.functions import attend_with_functions
from sdpa._core.checks import as_number, check_tensors
from sdpa._core.problem import Problem


def flex_results(
    arguments: tuple[Any, ...], return_aux: Any, aux_output: Callable[..., Any]
) -> Any:
    """`aux_output` is PyTorch's `AuxOutput`, whose module is slow to import."""
    query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse = arguments
    check_tensors(query, key, value)
    if query.dim() != 4 or key.dim() != 4 or value.dim() != 4:
        got = f"{query.dim()}, {key.dim()} and {value.dim()}"
        raise RuntimeError(f"query, key and value must have 4 dimensions, got {got}")
    heads, key_heads = query.shape[1], key.shape[1]
    if heads != key_heads and not (enable_gqa and key_heads > 0 and heads % key_heads == 0):
        rule = "a multiple of" if enable_gqa else "equal, without enable_gqa=True, to"
        raise ValueError(f"the query's heads must be {rule} the key's, got {heads} and {key_heads}")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given: use AuxRequest(lse=True)")

    scale = as_number(scale)
    problem = Problem(query, key, value, scale, score_mod=score_mod, block_mask=block_mask)
    if return_aux is None:
        problem.return_lse = bool(return_lse)
        results = attend_with_functions(problem)
        return results if return_lse else results[0]
    problem.return_lse = bool(return_aux.lse)
    out, *rest = attend_with_functions(problem, bool(return_aux.max_scores))
    lse = rest[0] if return_aux.lse else None
    return out, aux_output(lse=lse, max_scores=rest[-1] if return_aux.max_scores else None)
