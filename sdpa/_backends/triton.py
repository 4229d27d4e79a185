"""Our Triton kernels: the GPU path that needs no nvcc. Triton is imported on first use."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sdpa._backends.gpu.backend import GpuBackend, why_too_long
from sdpa._compat.compiler import never_compiled, run_while_tracing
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
from sdpa._core.problem import Problem, Result
from sdpa._core.softmax import Upstream
from sdpa._core.symbolic import always
from sdpa._core.transforms import may_differentiate
from sdpa._kernels.configs import HEAD_DIMS, MOST_DECODE_ROWS
from sdpa._ops.bypass import may_bypass_operator
from sdpa._ops.checks import (
    Programs,
    check_backward,
    check_forward,
    check_functions,
    check_tangent,
)
from sdpa._ops.pair import split_backward_inputs, split_flex_backward_inputs
from sdpa._ops.registration import register_flex_operators, register_kernel_operators

_OLDEST_TRITON = (3, 6)
_LARGEST_HEAD_DIM = HEAD_DIMS[-1]
_LATENT_KEY_DIM, _LATENT_VALUE_DIM = 576, 512  # At which multi-head latent attention decodes.
_NO_PROGRAMS = Programs()
_LONGEST = 2**29  # The kernels count rows and keys in int32, and add a window to them.
_OPTIONS = (
    *("mask", "softcap", "alibi_slopes", "sinks", "wide_results", "return_lse"),
    *("score_mod", "block_mask"),
    *(*WINDOW, *DROPOUT, *SEQUENCES, *SCALES, *HINTS),
)


class TritonBackend(GpuBackend):
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def limit(self, problem: Problem, is_forced: bool) -> str | None:
        if not problem.is_nested() and _is_wide(problem):
            variables = [each for each in problem.variables() if each is not None]
            if problem.for_backward or any(may_differentiate(each) for each in variables):
                return _why_too_wide(problem)
        return GpuBackend.limit(self, problem, is_forced)

    def why_not_on(self, gpu: GpuFacts, problem: Problem) -> str | None:
        if 0 < gpu.capability < 80:
            return f"needs sm_80 or later, got {gpu.architecture}"
        if _is_wide(problem):
            key_dim, value_dim = problem.key.shape[3], problem.value.shape[3]
            fits = key_dim <= _LATENT_KEY_DIM and value_dim <= _LATENT_VALUE_DIM
            if not fits or problem.query.dtype == torch.float32:
                return _why_too_wide(problem)
        return why_too_long(problem, _LONGEST) or why_no_triton()

    def why_leave(self, gpu: GpuFacts, problem: Problem) -> str | None:
        is_dense = _is_wide(problem) and not (problem.has_sequences() or problem.has_scales())
        if is_dense and not always(problem.query.shape[2] <= MOST_DECODE_ROWS):
            return f"has only decode tiles for head dims above {_LARGEST_HEAD_DIM}"
        return GpuBackend.why_leave(self, gpu, problem)

    def run(self, problem: Problem) -> Result:
        """Inference goes round the operator, which would repeat the checks of dispatch."""
        if problem.return_lse or not may_bypass_operator(problem):
            return GpuBackend.run(self, problem)
        gpu = self.gpus.facts(problem.query.device)
        assert gpu is not None
        return _launch_for_output(problem, gpu), None


def _is_wide(problem: Problem) -> bool:
    return problem.key.shape[3] > _LARGEST_HEAD_DIM or problem.value.shape[3] > _LARGEST_HEAD_DIM


def _why_too_wide(problem: Problem) -> str:
    return (
        f"takes head dims up to {_LARGEST_HEAD_DIM}, or in 16 bits and without derivatives "
        f"key dims up to {_LATENT_KEY_DIM} and value dims up to {_LATENT_VALUE_DIM}, "
        f"got {problem.key.shape[3]} and {problem.value.shape[3]}"
    )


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
    gpu = _gpu_for(problem, is_derivative=True)
    with torch.cuda.device_of(problem.query):
        return _kernels().tangents_of_results(problem, out, tangents, gpu)


def _flex_forward(*inputs: Any) -> tuple[Tensor, ...]:
    return _launch_forward(TRITON.flex_operators.split(inputs)[0])


def _flex_backward(*inputs: Any) -> list[Tensor]:
    problem, gradient_words, upstream, needs_mask_grad = split_flex_backward_inputs(inputs)
    return list(_launch_backward(problem, upstream, needs_mask_grad, gradient_words))


def _launch_forward(problem: Problem) -> tuple[Tensor, ...]:
    check_forward(problem)
    gpu, programs = _gpu_for(problem), check_functions(problem)
    with torch.cuda.device_of(problem.query):
        return _kernels().forward(problem, programs, gpu)


@never_compiled
def _launch_for_output(problem: Problem, gpu: GpuFacts) -> Tensor:
    with torch.cuda.device_of(problem.query):
        return _kernels().output_alone(problem, _NO_PROGRAMS, gpu)


def _launch_backward(
    problem: Problem, upstream: Upstream, needs_mask_grad: bool, gradient_words: Sequence[int] = ()
) -> tuple[Tensor, ...]:
    check_backward(problem, upstream, needs_mask_grad)
    gpu, programs = _gpu_for(problem, is_derivative=True), check_functions(problem, gradient_words)
    with torch.cuda.device_of(problem.query):
        return _kernels().backward(
            *upstream[:2], upstream[2:], needs_mask_grad, problem, programs, gpu
        )


@cache
def _kernels() -> Any:
    return import_module("sdpa._kernels.launch")


def _gpu_for(problem: Problem, is_derivative: bool = False) -> GpuFacts:
    device, dtype = problem.query.device, problem.query.dtype
    gpu = TRITON.gpus.facts(device) if device.type == TRITON.gpus.device_type else None
    if gpu is None:
        raise RuntimeError(f"query must be on a GPU for the Triton operators, got {device}")
    if dtype not in TRITON.dtypes:
        raise RuntimeError(f"query must be float16, bfloat16 or float32 for Triton, got {dtype}")
    reason = TRITON.unlisted_option(problem) or TRITON.why_not_on(gpu, problem)
    if is_derivative and _is_wide(problem):
        reason = _why_too_wide(problem)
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
