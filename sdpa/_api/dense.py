"""The dense entry points. Each only describes its call as a `Problem`."""

from numbers import Integral
from typing import Any, Literal, overload

import torch
from torch import SymInt, Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from sdpa._core.checks import check_tensors, check_ungrouped_heads
from sdpa._core.problem import UNBOUNDED, Problem
from sdpa._dispatch.plan import Explanation, attend, explain_problem
from sdpa._dispatch.short_path import attend_if_plain

Window = tuple[int | None, int | None]
Align = Literal["bottom_right", "top_left"]
_ALIGNS = ("bottom_right", "top_left")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    `attn_mask` and `is_causal` may be given together. A row that sees no key gives zeros.
    """
    out = attend_if_plain(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, False
    )
    if out is not None:
        return out
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if isinstance(query, Proxy):  # torch.fx records the call whole, as it does PyTorch's.
        return handle_torch_function(
            scaled_dot_product_attention, (query,), *arguments, scale=scale, enable_gqa=enable_gqa
        )
    return as_torch_returns(attend(torch_problem(*arguments, scale, enable_gqa))[0])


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
    """
    has_extras = not (window is None and softcap is None and alibi_slopes is None and sinks is None)
    if not (has_extras or return_lse) and align in _ALIGNS:
        out = attend_if_plain(
            query, key, value, mask, dropout_p, causal, scale, True, align == "bottom_right"
        )
        if out is not None:
            return out
    problem = attention_problem(
        query,
        key,
        value,
        mask=mask,
        causal=causal,
        window=window,
        align=align,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        return_lse=return_lse,
    )
    out, lse = attend(problem)
    return out if lse is None else (out, lse)


def explain(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Explanation:
    """Says which backend would serve this `attention` call, and why no other. Runs no kernel."""
    check_option_names(options)
    return explain_problem(attention_problem(query, key, value, **options))


def torch_problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Problem:
    """The problem that PyTorch's arguments describe."""
    check_tensors(query, key, value)
    if not enable_gqa:
        check_ungrouped_heads(query, key, value)
    problem = Problem(query, key, value, _as_number(scale), attn_mask)
    problem.dropout_p = _as_number(dropout_p)
    if is_causal:
        problem.window_right = 0
    if _is_causal_bias(attn_mask):
        _translate_causal_bias(problem, attn_mask)
    return problem


def as_torch_returns(out: Tensor) -> Tensor:
    """Unless it is 4-D, PyTorch's result is contiguous, and may be changed before backward."""
    if out.dim() == 4 or out.is_nested:
        return out
    return (
        out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    )


def attention_problem(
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
) -> Problem:
    """The problem that `attention`'s arguments describe."""
    check_tensors(query, key, value)
    if align not in _ALIGNS:
        raise RuntimeError(f"align must be 'bottom_right' or 'top_left', got {align!r}")
    if _is_causal_bias(mask):
        raise RuntimeError("mask must be a plain tensor, got a CausalBias: use causal and align")
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _window_sides(window)
    return Problem(
        query,
        key,
        value,
        scale,
        mask,
        window_left=left,
        window_right=0 if causal else right,
        bottom_right=align == "bottom_right",
        softcap=0.0 if softcap is None else softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        return_lse=return_lse,
    )


def check_option_names(options: dict[str, Any]) -> None:
    for name in options:
        if name not in _OPTIONS:
            raise RuntimeError(f"options must be among {', '.join(_OPTIONS)}, got {name}")


_OPTIONS = tuple(attention_problem.__kwdefaults__ or ())


def _as_number(option: Any) -> Any:
    """PyTorch takes a 0-dimensional tensor for a float."""
    is_scalar = isinstance(option, Tensor) and not (option.dim() or option.requires_grad)
    return option.item() if is_scalar else option


def _is_causal_bias(mask: object) -> bool:
    # By name, because importing `torch.nn.attention.bias` imports the whole compiler.
    return mask is not None and type(mask).__name__ == "CausalBias"


def _translate_causal_bias(problem: Problem, bias: Any) -> None:
    """A `CausalBias` holds no data: it stands for a causal window."""
    if problem.window_right == 0:
        raise RuntimeError("is_causal must be False when attn_mask is a CausalBias, got True")
    problem.mask, problem.window_right = None, 0
    problem.bottom_right = bias.variant.name == "LOWER_RIGHT"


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
