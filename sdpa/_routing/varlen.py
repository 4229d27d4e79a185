"""CPU kernels for the aten operators behind `torch.nn.attention.varlen`, which torch lacks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa._api.flash_layout import check_indices, run, set_scoring, varlen_problem
from sdpa._compat.operators import VARLEN_BACKWARD, VARLEN_FORWARD, VARLEN_FORWARD_INTO
from sdpa._core.autocast import without_autocast
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._core.softmax import Upstream
from sdpa._dispatch.plan import plan
from sdpa._routing.state import NOT_ACTIVE, routing


def register(library: torch.library.Library) -> None:
    kernels = {
        VARLEN_FORWARD: _forward,
        VARLEN_FORWARD_INTO: _forward_into,
        VARLEN_BACKWARD: _backward,
    }
    for operator, kernel in kernels.items():
        if operator is not None:
            library.impl(operator, kernel, "CPU")


def _problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Problem:
    """The problem that `aten::_flash_attention_forward`'s arguments describe."""
    if dropout_p != 0 or return_debug_mask or alibi_slopes is not None:
        raise RuntimeError(
            "on the CPU, _flash_attention_forward serves varlen_attn, which has no dropout_p,"
            " return_debug_mask or alibi_slopes; use sdpa.flash_attn for those"
        )
    if block_table is not None:
        if seqused_k is None:
            raise RuntimeError("seqused_k must give the lengths for block_table, got None")
        cum_seq_k = None
    elif cum_seq_k is None:
        raise RuntimeError("cu_seq_k must be given unless block_table is, got None")
    check_indices(("sequences",), query, seqused_k=seqused_k)

    problem = varlen_problem(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, block_table)
    if value.shape[-1] != query.shape[-1]:
        raise RuntimeError(
            f"value must have the query's head dim {query.shape[-1]} in varlen_attn,"
            f" got {value.shape[-1]}"
        )
    window = [UNBOUNDED if side is None else side for side in (window_size_left, window_size_right)]
    set_scoring(problem, query.shape[-1] ** -0.5 if scale is None else scale, is_causal, window)
    problem.key_ends = seqused_k
    problem.num_splits = num_splits or 0
    problem.for_backward = seqused_k is None  # Autograd is above us, so assume that it is on.
    problem.return_lse = True
    return problem


def _attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """Results in the dtypes that torch's shape functions promise: the query's, and float32."""
    if routing.why_not() is NOT_ACTIVE:
        raise NotImplementedError(
            "aten::_flash_attention_forward, which varlen_attn calls, runs on the CPU only while"
            " sdpa.activate() is in force"
        )
    with torch.no_grad(), without_autocast(problem.query):
        out, lse = run(problem)
    assert lse is not None
    return out, lse.float()


def _laid_out_like(tensor: Tensor, result: Tensor) -> Tensor:
    """Compiled code relies on `empty_like`'s strides, which are nearly always ours."""
    expected = torch.empty_like(tensor)
    return result if result.stride() == expected.stride() else expected.copy_(result)


def _forward(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    out, lse = _attend(_problem(query, *args, **kwargs))
    rng_state, unused = (query.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return _laid_out_like(query, out), lse, rng_state, unused, query.new_empty(0)


def _forward_into(out: Tensor, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if out.shape != query.shape or out.dtype != query.dtype:
        raise RuntimeError(
            f"out must be {query.dtype} of shape {tuple(query.shape)}, like the query,"
            f" got {out.dtype} of shape {tuple(out.shape)}"
        )
    result, lse = _attend(_problem(query, *args, **kwargs))
    out.copy_(result)
    return lse


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor,
    cum_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    inputs = query, key, value
    problem = _problem(*inputs, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, **options)
    with without_autocast(query):
        # In backward, what is forced is what was forced in forward.
        backend = plan(problem, may_split=False).backend
        if query.dtype == torch.float32:
            lse = logsumexp[None]
            saved = out[None].transpose(1, 2), lse, (lse != -torch.inf).float()
        else:  # torch saved a 16-bit output or a float32 LSE: too coarse for these gradients.
            saved = backend.forward(replace(problem, wide_results=True))
        grads = backend.backward(problem, Upstream(grad_out[None].transpose(1, 2), None, *saved))
    return tuple(
        _laid_out_like(tensor, grad[0].transpose(0, 1).to(tensor.dtype))
        for tensor, grad in zip(inputs, grads, strict=True)
    )
