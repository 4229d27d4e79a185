"""flash-attn's decode step: rotate, append to a KV cache, and attend to it."""

from typing import Any

import torch
from torch import Tensor

from sdpa._api.flash_layout import (
    DENSE,
    INTEGERS,
    PAGED,
    check_heads,
    check_indices,
    check_layout,
    set_scales,
    set_scoring,
    unboxed,
)
from sdpa._compat.dual_level import may_have_tangents
from sdpa._compat.modes import may_be_transformed
from sdpa._core.autocast import without_autocast
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._core.transforms import has_tangent, refuse_derivatives_of_bytes
from sdpa._dispatch.plan import plan
from sdpa._ops.cache import APPEND, QUANTIZED_APPEND, ROTARY

_FARTHEST = 2**31  # No sequence is longer.


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> Any:
    """Appends `k` and `v` to a cache in place, if they are given, and attends to the cache.

    `q`, `k` and `v` are (batch, length, heads, dim). A cache is (entries, capacity, heads, dim),
    or (pages, page, heads, dim) with `block_table`. A sequence uses the slots from `cache_leftpad`
    up to `cache_seqlens`, where its new tokens go; `cache_seqlens` itself is not updated.

    The rotary tables are (positions, rotary dim / 2). They turn new keys by their slot. Query row
    `i` is at `cache_seqlens + i` if causal or windowed, and at `cache_seqlens` otherwise.

    8-bit caches come with `k_scales` and `v_scales`, of their shapes less the last dimension. New
    tokens are quantised as they are written, with their scales.

    Returns `out`, or `(out, lse)` with `return_softmax_lse`. Neither has a gradient.
    """
    check_layout(DENSE, q=q)
    check_layout(DENSE if block_table is None else PAGED, k_cache=k_cache, v_cache=v_cache)
    check_heads(q, k_cache, v_cache)
    batch, num_splits = q.shape[0], unboxed(num_splits)
    rotary_interleaved = bool(rotary_interleaved)
    if isinstance(cache_seqlens, INTEGERS):
        if not torch.compiler.is_compiling() and not -_FARTHEST <= cache_seqlens < _FARTHEST:
            raise RuntimeError(f"cache_seqlens must fit an int32, got {cache_seqlens}")
        cache_seqlens = q.new_full((batch,), cache_seqlens, dtype=torch.int32)
    check_indices(
        (batch,),
        q,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
    )
    check_indices((batch, "pages per sequence"), q, block_table=block_table)
    _check_new_tokens(batch, k, v, rotary_cos, rotary_sin, cache_seqlens)
    if k is not None and may_have_tangents():
        rotated = () if rotary_cos is None else (q, rotary_cos, rotary_sin)
        # Dynamo drops the tangents of its inputs, and these operators would not notice them later.
        is_blind = torch.compiler.is_dynamo_compiling() and not may_be_transformed()
        ask = torch.compiler.disable(has_tangent) if is_blind else has_tangent
        if ask((k, v, k_cache, v_cache, *rotated)):
            raise RuntimeError(
                "appending to a cache and its rotary embedding have no tangent: "
                "use flash_attn_func and apply_rotary_emb"
            )
    if cache_batch_idx is not None and block_table is not None:
        raise RuntimeError("cache_batch_idx must be None when block_table is given")
    if not (isinstance(num_splits, INTEGERS) and 0 <= num_splits < 2**31):
        raise RuntimeError(f"num_splits must be an int32 of at least 0, got {num_splits!r}")

    problem = Problem(
        q.transpose(1, 2),
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        key_starts=cache_leftpad,
        key_ends=cache_seqlens,
        cache_index=cache_batch_idx,
        block_table=block_table,
        num_splits=num_splits,
        return_lse=bool(return_softmax_lse),
    )
    set_scoring(problem, softmax_scale, causal, window_size, softcap, alibi_slopes)
    set_scales(problem, k_scales, v_scales)
    if problem.has_scales():
        refuse_derivatives_of_bytes(problem)
    if cache_batch_idx is None and block_table is None:
        _check_entries(batch, k_cache=k_cache, v_cache=v_cache)
        if k_cache.shape[0] != batch or v_cache.shape[0] != batch:
            problem = problem.with_keys(lambda tensor: tensor[:batch])

    # Autocast would copy the whole cache at every step.
    with torch.no_grad(), without_autocast(q):
        # Whatever can refuse the call must do so before the cache is written.
        planned = plan(problem, may_split=False)
        if k is not None:
            advance = problem.window_left != UNBOUNDED or problem.window_right != UNBOUNDED
            if rotary_cos is not None:
                problem.query = ROTARY(
                    q, rotary_cos, rotary_sin, cache_seqlens, rotary_interleaved, advance
                ).transpose(1, 2)
            written = (k_cache, v_cache, k_scales, v_scales)[: 4 if problem.has_scales() else 2]
            left = problem.window_left
            # A compiler may run the append first, so it checks the query's positions too.
            problem.key_ends = (QUANTIZED_APPEND if problem.has_scales() else APPEND)(
                *written, k, v, cache_seqlens, cache_leftpad, cache_batch_idx, block_table,
                rotary_cos, rotary_sin, rotary_interleaved, q.shape[1] if advance else 1,
                UNBOUNDED if left == UNBOUNDED else min(left, _FARTHEST) + q.shape[1],
            )  # fmt: skip
            if not torch.compiler.is_compiling():
                torch.autograd.graph.increment_version([x for x in written if x is not None])
        out, lse = planned.run()
    out = out.transpose(1, 2)
    return (out, lse) if return_softmax_lse else out


def _check_new_tokens(
    batch: int,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Tensor | None,
) -> None:
    if k is not None or v is not None:
        check_layout((batch, *DENSE[1:]), k=k, v=v)
        if cache_seqlens is None:
            raise RuntimeError("cache_seqlens must say where to append k and v, got None")
    if rotary_cos is not None or rotary_sin is not None:
        check_layout(("positions", "rotary dim / 2"), rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        if k is None:
            raise RuntimeError("rotary_cos and rotary_sin need new k and v, got None")


def _check_entries(batch: int, **caches: Tensor) -> None:
    for name, cache in caches.items():
        if cache.shape[0] < batch:
            raise RuntimeError(
                f"{name} must have an entry for each of {batch} sequences, got {cache.shape[0]}"
            )
