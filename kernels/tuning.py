"""With SDPA_AUTOTUNE=1, Triton's autotuner chooses among each kernel's candidate tiles.

It times all that depends on the tiles: the lists of tiles, the kernel, and decode's merge. Its
choice holds for one *kind* of call, whatever the lengths, and Triton keeps it on disk.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton

from sdpa._core.gpu_facts import GpuFacts
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._kernels import configs
from sdpa._kernels.call import Call
from sdpa._kernels.configs import Config
from sdpa._kernels.describe import most_keys, takes_descriptors

IS_ON = os.environ.get("SDPA_AUTOTUNE") == "1"
# A smaller call would time only the launch, and its choice would then bind the large ones.
FEWEST_SCORES, FEWEST_DECODE_SCORES = 2**24, 2**17

Run = Callable[[Config], object]

_chosen: dict[tuple[Any, ...], Config] = {}
_timing = threading.Lock()


def fastest(
    kernel: triton.JITFunction, problem: Problem, gpu: GpuFacts, call: Call, fixed: Config, run: Run
) -> Config:
    """It may `run` each candidate many times. `fixed` is the table's entry."""
    name, (batch, heads, rows, _) = kernel.__name__, problem.query.shape
    fewest = FEWEST_DECODE_SCORES if name == "decode" else FEWEST_SCORES
    is_repeatable = problem.deterministic or torch.are_deterministic_algorithms_enabled()
    is_small = batch * heads * rows * most_keys(problem) < fewest
    candidates = candidates_for(kernel, problem, gpu, call, fixed)
    if is_small or is_repeatable or len(candidates) == 1:
        return fixed
    kind = gpu.name, *_kind(problem, call)
    key = name, kind, candidates
    if key not in _chosen:
        if torch.cuda.is_current_stream_capturing():  # Timing waits for the GPU.
            return fixed
        with _timing:
            _chosen[key] = _time(kernel, str(kind), candidates, run)
    return _chosen[key]


def candidates_for(
    kernel: triton.JITFunction, problem: Problem, gpu: GpuFacts, call: Call, fixed: Config
) -> tuple[Config, ...]:
    if problem.query.dtype == torch.float32:  # Its tiles spill registers as it is.
        return (fixed,)
    head_dim = max(problem.key.shape[3], problem.value.shape[3])
    return configs.candidates(gpu, kernel.__name__, fixed, head_dim, takes_descriptors(call))


def _kind(problem: Problem, call: Call) -> tuple[Any, ...]:
    """What changes the work of a kernel's loop."""
    parts = call.pages, call.softcap, call.alibi_slopes, call.dropout, call.blocks, call.score_mod
    return (
        *[None if view is None else view.data.dtype for view in (call.query, call.key, call.mask)],
        *(problem.key.shape[3], problem.value.shape[3], call.heads_per_key, problem.for_backward),
        *(problem.window_left != UNBOUNDED, problem.window_right != UNBOUNDED),
        *[part is not None for part in parts],
    )


class _Trial:
    """What the autotuner takes for a kernel. The source of `fn` is part of its key on disk."""

    arg_names = ("run", "kind")

    def __init__(self, fn: triton.JITFunction) -> None:
        self.fn = fn

    def run(self, run: Run, kind: str, **options: Any) -> None:
        run(Config(*[options[field] for field in Config._fields]))


def _time(
    kernel: triton.JITFunction, kind: str, candidates: tuple[Config, ...], run: Run
) -> Config:
    choices = [triton.Config(each._asdict(), each.warps, each.stages) for each in candidates]
    tuner = triton.autotune(choices, ["kind"], cache_results=True)(_Trial(kernel))
    try:
        tuner.run(run, kind)
    except triton.OutOfResources:  # No candidate fits.
        return configs.SMALLEST
    return Config(**tuner.best_config.kwargs)
