"""What `torch.onnx.export` traces in place of our operators: the formula, in standard ones."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import dropout

from sdpa._compat.onnx import decompose_for_onnx
from sdpa._compat.operators import Operator
from sdpa._core.formula import masked_scores, repeat_heads, widened
from sdpa._core.layout import in_order_of
from sdpa._core.padded import padded, unpadded
from sdpa._core.problem import Problem, accumulation_dtype
from sdpa._core.softmax import Softmax, weight_of
from sdpa._ops import cache
from sdpa._ops.pair import PAIRS
from sdpa._ops.quantize import QUANTIZE, quantize

_LOWERED: dict[Operator, Callable[..., Any]] = {
    QUANTIZE: quantize,
    cache.ROTARY: cache.rotary,
    cache.APPEND: cache.cache_append,
    cache.QUANTIZED_APPEND: cache.quantized_cache_append,
}


def lower(operator: Operator) -> Callable[..., Any]:
    for pair in PAIRS.values():
        if operator is pair.forward:
            return lambda *inputs: tuple(forward(pair.split(inputs)[0]))
    if operator not in _LOWERED:
        raise RuntimeError(
            f"ONNX cannot express {operator.name()}: sdpa exports attention's forward pass in one "
            "process, and no derivative or communication"
        )
    return _LOWERED[operator]


def forward(problem: Problem) -> Softmax:
    dtype = accumulation_dtype(problem.query.dtype)
    key = widened(problem.key, problem.key_scales, dtype)
    value = widened(problem.value, problem.value_scales, dtype)
    wide = replace(problem, key=key, value=value, key_scales=None, value_scales=None)
    results = unpadded(wide, _dense(padded(wide))) if wide.has_sequences() else _dense(wide)
    # The program's later views count on the operator's strides.
    out = in_order_of(problem.query, results.out.to(problem.result_dtype()))
    return Softmax(out, results.row_max.contiguous(), results.row_sum.contiguous())


def _dense(problem: Problem) -> Softmax:
    """It spells softmax as the one operator that a runtime has a kernel for."""
    logits = masked_scores(problem)
    if problem.sinks is not None:
        logits = torch.cat([logits, problem.sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
    weights = logits.softmax(-1)
    if problem.sinks is not None:
        weights = weights[..., :-1]
    if problem.dropout_p:
        weights = dropout(weights, problem.dropout_p)
    out = weights @ repeat_heads(problem.value, problem.query.shape[1])
    row_max = logits.amax(-1)
    row_sum = weight_of(logits, row_max[..., None]).sum(-1)
    return Softmax(torch.where(row_max[..., None] == -math.inf, 0, out), row_max, row_sum)


decompose_for_onnx("sdpa", lower)
