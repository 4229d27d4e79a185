"""flash-attn's differentiable functions, over dense batches and packed sequences."""

from typing import Any

from torch import Tensor

from sdpa._api.flash_layout import (
    check_layout,
    dense_problem,
    run,
    set_scales,
    set_scoring,
    unboxed,
    varlen_problem,
)
from sdpa._core.problem import Problem
from sdpa._dispatch.short_path import try_short_path


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, length, heads, dim) tensors; `k` and `v` may have fewer heads.

    Returns `out`, shaped like `q`. With `return_attn_probs` it returns `(out, lse, None)`, where
    the LSE is (batch, heads, length).
    """
    problem = dense_problem(q, k, v)
    set_scoring(problem, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if alibi_slopes is None and not return_attn_probs:
        out = try_short_path(
            problem.query, problem.key, problem.value, None, dropout_p, problem.scale, True,
            problem.window_right, problem.window_left, True, problem.softcap,
        )  # fmt: skip
        if out is not None:
            return out.transpose(1, 2)
    return _run_differentiable(problem, dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` of shape (batch, length, 2, heads, dim)."""
    check_layout(("batch", "length", 2, "heads", "dim"), kv=kv)
    k, v = kv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` of shape (batch, length, 3, heads, dim)."""
    check_layout(("batch", "length", 3, "heads", "dim"), qkv=qkv)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> Any:
    """Attention over sequences packed end to end in (total, heads, dim) tensors.

    Sequence `s` owns tokens `cu_seqlens[s]` up to `cu_seqlens[s + 1]`; the offsets are int32. With
    `block_table`, `k` and `v` are (pages, page, heads, dim), and derivatives use the formula.
    8-bit `k` and `v` come with `k_scales` and `v_scales`, of their shapes less the last dimension.

    Returns `out`, shaped like `q`. With `return_attn_probs` it returns `(out, lse, None)`, where
    the LSE is (heads, total).
    """
    check_layout(("sequences + 1",), cu_seqlens_k=cu_seqlens_k)
    problem = varlen_problem(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table
    )
    set_scales(problem, k_scales, v_scales)
    set_scoring(problem, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run_differentiable(problem, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` of shape (total, 2, heads, dim)."""
    check_layout(("total", 2, "heads", "dim"), kv=kv)
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` of shape (total, 3, heads, dim)."""
    check_layout(("total", 3, "heads", "dim"), qkv=qkv)
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def _run_differentiable(
    problem: Problem, dropout_p: float, deterministic: bool, return_attn_probs: bool
) -> Any:
    problem.dropout_p = unboxed(dropout_p)
    problem.deterministic = bool(deterministic)
    problem.return_lse = bool(return_attn_probs)
    out, lse = run(problem)
    return (out, lse, None) if return_attn_probs else out
