"""Our Triton kernels: the GPU path that needs no nvcc. Triton is imported on first use."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sdpa._backends.gpu.backend import GpuBackend, why_too_long
from sdpa._compat.compiler import run_while_tracing
from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.options import (
    DROPOUT,
    HINTS,
    SCALES,
    SEQUENCES,
    TANGENT_ONLY,
    WINDOW,
    backward_schema,
    flex_backward_schema,
    flex_forward_schema,
    forward_schema,
    tangent_schema,
)
from sdpa._core.problem import Problem
from sdpa._core.softmax import Upstream
from sdpa._ops.checks import check_backward, check_forward, check_functions, check_tangent
from sdpa._ops.pair import split_backward_inputs, split_flex_backward_inputs
from sdpa._ops.registration import register_flex_operators, register_kernel_operators

_OLDEST_TRITON = (3, 6)
_LARGEST_HEAD_DIM = 256
_LONGEST = 2**29  # The kernels count rows and keys in int32, and add a window to them.
_OPTIONS = (
    *("mask", "softcap", "alibi_slopes", "sinks", "wide_results", "return_lse"),
    *("score_mod", "block_mask"),
    *(*WINDOW, *DROPOUT, *SEQUENCES, *SCALES, *HINTS),
)


class TritonBackend(GpuBackend):
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def why_not_on(self, gpu: GpuFacts, problem: Problem) -> str | None:
        if 0 < gpu.capability < 80:
            return f"needs sm_80 or later, got {gpu.architecture}"
        dim = max(problem.key.shape[3], problem.value.shape[3])
        if dim > _LARGEST_HEAD_DIM:
            return f"takes head dims up to {_LARGEST_HEAD_DIM}, got {dim}"
        return why_too_long(problem, _LONGEST) or why_no_triton()


@run_while_tracing
def why_no_triton() -> str | None:
    return _try_import()


@cache
def _try_import() -> str | None:
    needs = f"needs Triton {'.'.join(map(str, _OLDEST_TRITON))} or later"
    try:
        import triton

        version = triton.__version__
    except (ImportError, AttributeError) as error:  # Any folder named triton can be imported.
        return f"{needs}: {error}"
    is_recent = tuple(map(int, version.split(".")[:2])) >= _OLDEST_TRITON
    return None if is_recent else f"{needs}, got {version}"


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return _launch_forward(Problem(*arguments))


def _backward(*inputs: Any) -> tuple[Tensor, ...]:
    return _launch_backward(*split_backward_inputs(inputs))


def _tangent(*inputs: Any) -> tuple[Tensor, ...]:
    (out, *tangents), problem = inputs[: len(TANGENT_ONLY)], Problem(*inputs[len(TANGENT_ONLY) :])
    check_tangent(problem, out, tangents)
    gpu = _gpu_for(problem)
    from sdpa._kernels import launch

    with torch.cuda.device_of(problem.query):
        return launch.tangents_of_results(problem, out, tangents, gpu)


def _flex_forward(*inputs: Any) -> tuple[Tensor, ...]:
    return _launch_forward(TRITON.flex_operators.split(inputs)[0])


def _flex_backward(*inputs: Any) -> list[Tensor]:
    problem, gradient_words, upstream, needs_mask_grad = split_flex_backward_inputs(inputs)
    return list(_launch_backward(problem, upstream, needs_mask_grad, gradient_words))


def _launch_forward(problem: Problem) -> tuple[Tensor, ...]:
    check_forward(problem)
    gpu, programs = _gpu_for(problem), check_functions(problem)
    from sdpa._kernels import launch

    with torch.cuda.device_of(problem.query):
        return launch.forward(problem, programs, gpu)


def _launch_backward(
    problem: Problem, upstream: Upstream, needs_mask_grad: bool, gradient_words: Sequence[int] = ()
) -> tuple[Tensor, ...]:
    check_backward(problem, upstream, needs_mask_grad)
    gpu, programs = _gpu_for(problem), check_functions(problem, gradient_words)
    from sdpa._kernels import launch

    with torch.cuda.device_of(problem.query):
        return launch.backward(*upstream[:2], upstream[2:], needs_mask_grad, problem, programs, gpu)


def _gpu_for(problem: Problem) -> GpuFacts:
    device, dtype = problem.query.device, problem.query.dtype
    gpu = TRITON.gpus.facts(device) if device.type == TRITON.gpus.device_type else None
    if gpu is None:
        raise RuntimeError(f"query must be on a GPU for the Triton operators, got {device}")
    if dtype not in TRITON.dtypes:
        raise RuntimeError(f"query must be float16, bfloat16 or float32 for Triton, got {dtype}")
    reason = TRITON.unlisted_option(problem) or TRITON.why_not_on(gpu, problem)
    if reason is not None:
        raise RuntimeError(f"the Triton backend {reason}")
    return gpu


_library = torch.library.Library("sdpa", "FRAGMENT")
for _name, _schema, _kernel in (
    ("triton_attention_forward", forward_schema(), _forward),
    ("triton_attention_backward", backward_schema(), _backward),
    ("triton_attention_tangent", tangent_schema(), _tangent),
    ("triton_flex_forward", flex_forward_schema(), _flex_forward),
    ("triton_flex_backward", flex_backward_schema(), _flex_backward),
):
    _library.define(_name + _schema)
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
TRITON = TritonBackend(
    "triton", _OPTIONS, register_kernel_operators("sdpa", "triton_attention", "tangent")
)
TRITON.flex_operators = register_flex_operators("sdpa", "triton_flex")
