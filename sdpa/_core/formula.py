"""Attention straight from the formula: differentiable to any order, in quadratic memory."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa._core.autocast import without_autocast
from sdpa._core.dropout import kept_weights
from sdpa._core.function_formula import apply_functions
from sdpa._core.layout import in_order_of
from sdpa._core.options import DROPOUT, HINTS, SCALES, SEQUENCES, UNBOUNDED, WINDOW
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.sequences import split_sequences

# What the code below computes, or may safely ignore.
FORMULA_OPTIONS = (
    *("mask", "softcap", "alibi_slopes", "sinks", "wide_results", "return_lse"),
    *("score_mod", "block_mask"),
    *(*WINDOW, *DROPOUT, *SEQUENCES, *SCALES, *HINTS),
)


def reference_attention(problem: Problem) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of a normalised problem, which has its seed if it needs one."""
    with without_autocast(problem.query):
        if problem.has_sequences():
            parts = [dense_attention(part) for part in split_sequences(problem)]
            dim = 0 if problem.cu_seqlens_q is None else 2
            out = torch.cat([out for out, _ in parts], dim)
            lse = torch.cat([lse for _, lse in parts], dim)
        else:
            out, lse = dense_attention(problem)
    return in_order_of(problem.query, out.to(problem.result_dtype())), lse


def softmax_and_lse(logits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Where all logits are -inf, gives zeros and -inf, and all derivatives are zero."""
    row_max = logits.detach().amax(dim, keepdim=True)
    empty = row_max == -math.inf
    weights = (logits - row_max.masked_fill(empty, 0)).exp()
    row_sum = weights.sum(dim, keepdim=True).masked_fill(empty, 1)
    return weights / row_sum, (row_max + row_sum.log()).squeeze(dim)


def key_distances(problem: Problem) -> Tensor:
    """`(rows, keys)`: how far each key lies after each row's position. Diagonals broadcast."""
    rows, keys, device = problem.query.shape[2], problem.key.shape[2], problem.query.device
    diagonal = problem.diagonal + (keys - rows if problem.bottom_right else 0)
    positions = torch.arange(rows, device=device) + diagonal
    return torch.arange(keys, device=device) - positions[..., None]


def inside_window(problem: Problem) -> Tensor:
    """`(rows, keys)`: which keys each row's window holds."""
    distances = key_distances(problem)
    inside = torch.ones_like(distances, dtype=torch.bool)
    if problem.window_left != UNBOUNDED:
        inside = inside & (-distances <= problem.window_left)
    if problem.window_right != UNBOUNDED:
        inside = inside & (distances <= problem.window_right)
    return inside


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[1]
    return (
        tensor
        if own == heads
        else tensor[:, :, None].expand(-1, -1, heads // own, -1, -1).flatten(1, 2)
    )


def largest_scores(problem: Problem) -> Tensor:
    """Each row's, in a problem without sequence tensors."""
    with without_autocast(problem.query):
        return pad(masked_scores(problem).detach(), (0, 1), value=-math.inf).amax(-1)


def widened(tensor: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if scales is None else tensor.to(dtype) * scales[..., None]


def masked_scores(problem: Problem, corner: tuple[int, int] = (0, 0)) -> Tensor:
    """As they enter softmax."""
    assert problem.scale is not None
    dtype = accumulation_dtype(problem.query.dtype)
    key = repeat_heads(widened(problem.key, problem.key_scales, dtype), problem.query.shape[1])
    scores = problem.query.to(dtype) @ key.mT * problem.scale
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if problem.alibi_slopes is not None:
        scores = scores - problem.alibi_slopes[:, :, None, None] * key_distances(problem).abs()
    visible, mask = inside_window(problem), problem.mask
    if mask is not None and mask.dtype == torch.bool:
        visible, mask = visible & mask, None
    if problem.functions is not None:
        visible = visible if mask is None else visible & (mask != -math.inf)
        scores, visible = apply_functions(problem, scores, visible, corner)
    if mask is not None:
        scores = scores + mask.to(dtype)
    return torch.where(visible, scores, -math.inf)


def dense_attention(problem: Problem, corner: tuple[int, int] = (0, 0)) -> tuple[Tensor, Tensor]:
    """In the accumulation dtype. Functions count the rows and the keys from `corner`."""
    scores, (batch, heads, rows, _) = masked_scores(problem, corner), problem.query.shape
    value = repeat_heads(widened(problem.value, problem.value_scales, scores.dtype), heads)

    # A sink is one more key, with no value. One at -inf weighs nothing, and lets keys be empty.
    sinks = scores.new_full((heads,), -math.inf) if problem.sinks is None else problem.sinks
    logits = torch.cat([scores, sinks[:, None, None].expand(batch, heads, rows, 1)], -1)
    weights, lse = softmax_and_lse(logits, -1)
    weights = weights[..., :-1]
    if problem.dropout_p:
        rescale = 1 / (1 - problem.dropout_p) if problem.dropout_p < 1 else 0.0
        weights = weights * kept_weights(problem) * rescale
    return weights @ value, lse
