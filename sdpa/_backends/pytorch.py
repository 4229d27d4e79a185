"""PyTorch's own attention, for what no kernel of ours serves."""

import math

import torch
from torch import Tensor

from sdpa._backends.base import Backend
from sdpa._core.autocast import without_autocast
from sdpa._core.broadcasts import cast
from sdpa._core.formula import inside_window, repeat_heads
from sdpa._core.options import HINTS, UNBOUNDED, WINDOW
from sdpa._core.problem import Problem, Result


class TorchBackend(Backend):
    refusal = "cannot express"

    def limit(self, problem: Problem, is_forced: bool) -> str | None:
        if problem.is_nested() and _has_window(problem) and not is_causal_flag(problem):
            return "takes nested tensors only with no window, or causal with align='top_left'"
        return None

    def run(self, problem: Problem) -> Result:
        query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
        is_causal = is_causal_flag(problem)
        if _has_window(problem) and not is_causal:
            mask = _hide(mask, inside_window(problem))
        if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
            if query.dtype == torch.float64:
                mask = cast(
                    mask, torch.float64
                )  # Its CPU kernel misreads a float32 mask beside float64.
            elif not query.is_cpu:  # cuDNN misreads one beside 16 bits, and the others refuse it.
                query, key, value = [cast(each, torch.float32) for each in (query, key, value)]
        heads = query.size(-3) if query.dim() > 2 else 1
        if not problem.is_nested() and key.shape[1] != value.shape[1]:
            key, value = repeat_heads(key, heads), repeat_heads(value, heads)
        grouped = bool(key.dim() > 3 and key.size(1) != heads)
        with without_autocast(query):  # It has cast the inputs, and would round the mask.
            out = torch.nn.functional.scaled_dot_product_attention(
                query,
                key,
                value,
                mask,
                problem.dropout_p,
                is_causal,
                scale=problem.scale,
                enable_gqa=grouped,
            )
        return out.to(problem.query.dtype), None


def needs_no_conversion(problem: Problem) -> bool:
    """Whether PyTorch's function takes `problem` with no mask to build and no heads to copy."""
    return (
        TORCH.why_not(problem) is None
        and (not _has_window(problem) or is_causal_flag(problem))
        and problem.key.shape[1] == problem.value.shape[1]
    )


def fuses_on_cpu(problem: Problem) -> bool:
    """Whether PyTorch's CPU flash kernel takes `problem`, and is not known to get it wrong."""
    inputs, mask = (problem.query, problem.key, problem.value), problem.mask
    # It has no gradient for a mask, and its backward is wrong for a row full of `finfo.min`.
    if mask is not None and mask.is_floating_point() and problem.needs_grad():
        return False
    return (
        not problem.dropout_p
        and problem.key.shape[3] == problem.value.shape[3]
        and all(tensor.stride(3) == 1 for tensor in inputs)
        and needs_no_conversion(problem)
    )


def _has_window(problem: Problem) -> bool:
    return problem.window_left != UNBOUNDED or problem.window_right != UNBOUNDED


def is_causal_flag(problem: Problem) -> bool:
    """Whether `is_causal=True` says what the window says, sparing a mask."""
    if problem.window_left != UNBOUNDED or problem.window_right != 0 or problem.diagonal != 0:
        return False
    if problem.is_nested():
        return not problem.bottom_right
    # PyTorch hides keys before it scales, which a scale of zero or below undoes.
    if problem.mask is not None or (problem.scale is not None and problem.scale <= 0):
        return False
    return bool(not problem.bottom_right or problem.query.shape[2] == problem.key.shape[2])


def _hide(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)


TORCH = TorchBackend("torch", ("mask", "dropout_p", *WINDOW, *HINTS))
