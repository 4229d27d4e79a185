"""`sdpa.attention`, which only describes its call as a `Problem`."""

from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import SymInt, Tensor

from sdpa._api.functions import attend_with_functions
from sdpa._core.checks import check_tensors
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._dispatch.plan import attend
from sdpa._dispatch.short_path import try_short_path

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Window = tuple[int | None, int | None]
Align = Literal["bottom_right", "top_left"]
_ALIGNS = ("bottom_right", "top_left")
_NO_WINDOW = (UNBOUNDED, UNBOUNDED)


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]  # the overloads abbreviate the options
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    score_mod: Callable[..., Any] | None = None,
    block_mask: "BlockMask | None" = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over `(..., heads, length, dim)` tensors. Keys and values may have fewer heads.

    Args:
        mask: Boolean (true is visible) or additive. It may require grad.
        causal: Hides the keys after each row's position.
        window: `(left, right)` keys that a row sees around its position. `None` is unbounded.
        align: Whether the last row sits at the last key, or the first row at the first key.
        scale: Multiplies the scores. The default is `dim ** -0.5`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: `(heads,)` or `(batch, heads)`. Adds `-slope * distance`.
        sinks: `(heads,)` logits that join each row's denominator. They may require grad.
        dropout_p: The probability of dropping a weight.
        return_lse: Also returns each row's differentiable log-sum-exp, `(..., heads, length)`.
        score_mod: `(score, batch, head, row, key) -> score`, after softcap and ALiBi.
        block_mask: A `BlockMask`, as `sdpa.flex_attention.create_block_mask` makes.
        key_scales, value_scales: `(..., heads, keys)`, for the 8-bit tensors that `quantize` makes.
    """
    has_functions = score_mod is not None or block_mask is not None
    is_simple = alibi_slopes is None and sinks is None and not (return_lse or has_functions)
    if is_simple and key_scales is None and value_scales is None and align in _ALIGNS:
        left, right = _NO_WINDOW if window is None else _window_sides(window)
        out = try_short_path(
            query, key, value, mask, dropout_p, scale, True, 0 if causal else right, left,
            align == "bottom_right", 0.0 if softcap is None else softcap,
        )  # fmt: skip
        if out is not None:
            return out
    problem = attention_problem(
        query, key, value, mask, causal, window, align, scale, dropout_p, return_lse,
        softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks,
        key_scales=key_scales, value_scales=value_scales,
    )  # fmt: skip
    if has_functions:
        problem.score_mod, problem.block_mask = score_mod, block_mask
        results = attend_with_functions(problem)
        return (results[0], results[1]) if return_lse else results[0]
    out, lse = attend(problem)
    return out if lse is None else (out, lse)


def attention_problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    **same_names: Any,
) -> Problem:
    """The problem that `attention`'s arguments describe. In `same_names`, None is the default."""
    check_tensors(query, key, value)
    if align not in _ALIGNS:
        raise RuntimeError(f"align must be 'bottom_right' or 'top_left', got {align!r}")
    if is_causal_bias(mask):
        raise RuntimeError("mask must be a plain tensor, got a CausalBias: use causal and align")
    left, right = _NO_WINDOW if window is None else _window_sides(window)
    problem = Problem(
        query, key, value, scale, mask, left, 0 if causal else right, align == "bottom_right"
    )
    problem.dropout_p, problem.return_lse = dropout_p, return_lse
    for name, option in same_names.items():
        if option is not None:
            setattr(problem, name, option)
    return problem


def check_option_names(options: dict[str, Any]) -> None:
    for name in options:
        if name not in _KEYWORDS:
            raise RuntimeError(f"options must be among {', '.join(_KEYWORDS)}, got {name}")


_KEYWORDS = tuple(attention.__kwdefaults__ or ())


def is_causal_bias(mask: object) -> bool:
    # By name, because importing `torch.nn.attention.bias` imports the whole compiler.
    return mask is not None and type(mask).__name__ == "CausalBias"


def _window_sides(window: Window) -> tuple[int, int]:
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (is_pair and _is_window_side(window[0]) and _is_window_side(window[1])):
        raise RuntimeError(
            f"window must be (left, right), each None or an integer of at least 0, got {window!r}"
        )
    left, right = window
    return _window_side(left), _window_side(right)


def _window_side(side: int | None) -> int:
    # No int64 holds more. Comparing a symbolic side would add a guard.
    is_huge = side is not None and not torch.compiler.is_compiling() and side >= 2**63
    return UNBOUNDED if side is None or is_huge else side


def _is_window_side(side: object) -> bool:
    return side is None or (isinstance(side, (int, SymInt, Integral)) and not side < 0)
