"""Tile shapes for each kernel and architecture. They are fixed: nothing is tuned at run time.

Each fits its architecture's shared memory with every option on, which the tests check by compiling
it. None has been chosen by timing.
"""

from typing import NamedTuple

from sdpa._core.gpu_facts import GpuFacts


class Config(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # Tiles in flight in the main loop.


# Fused, `product * scale - row_max` is not zero at the maximum, and can overflow `exp`.
COMPILER_OPTIONS = {"enable_fp_fusion": False}

# For a compiler or a GPU on which a table's entry does not fit after all.
SMALLEST = Config(16, 16, 4, 1)

HEAD_DIMS = (32, 64, 128, 256)

# {architecture: {bytes per element: {kernel: (rows, keys, warps, stages) up to each of HEAD_DIMS}}}
# A decode tile has as few rows as the call needs, and at most these.
# fmt: off
_FLOAT32 = {
    "prefill":         [( 64,  64, 4, 2), ( 64,  32, 4, 2), ( 32,  32, 4, 1), ( 16,  16, 4, 1)],
    "decode":          [( 16,  64, 4, 2), ( 16,  32, 4, 2), ( 16,  32, 4, 1), ( 16,  16, 4, 1)],
    "query_gradients": [( 64,  64, 8, 1), ( 32,  32, 4, 1), ( 32,  16, 4, 1), ( 16,  16, 4, 1)],
    "key_gradients":   [( 64,  64, 8, 1), ( 32,  32, 4, 1), ( 16,  32, 4, 1), ( 16,  16, 4, 1)],
    "tangent":         [( 64,  32, 4, 1), ( 32,  32, 4, 1), ( 16,  16, 4, 1), ( 16,  16, 4, 1)],
}
TABLES = {
    "sm_80": {4: _FLOAT32, 2: {
        "prefill":         [(128,  64, 8, 3), (128,  64, 8, 3), (128,  64, 8, 3), ( 64,  32, 8, 2)],
        "decode":          [( 64,  64, 4, 3), ( 64,  64, 4, 3), ( 64,  64, 4, 3), ( 32,  32, 4, 3)],
        "query_gradients": [(128,  64, 8, 3), (128,  32, 4, 3), (128,  32, 8, 3), ( 64,  32, 8, 2)],
        "key_gradients":   [( 64, 128, 8, 3), ( 32, 128, 8, 3), ( 32,  64, 8, 2), ( 32,  32, 8, 2)],
        "tangent":         [(128,  32, 8, 2), (128,  32, 8, 2), ( 64,  32, 8, 2), ( 32,  16, 8, 2)],
    }},
    "sm_86": {4: _FLOAT32, 2: {
        "prefill":         [(128,  64, 8, 3), (128,  64, 8, 3), (128,  32, 8, 2), ( 64,  32, 8, 2)],
        "decode":          [( 64,  64, 4, 3), ( 64,  64, 4, 3), ( 32,  64, 4, 2), ( 16,  32, 4, 2)],
        "query_gradients": [(128,  64, 8, 3), (128,  32, 4, 3), ( 64,  32, 4, 2), ( 32,  16, 4, 2)],
        "key_gradients":   [( 64, 128, 8, 3), ( 32, 128, 8, 3), ( 32,  64, 8, 2), ( 16,  32, 8, 2)],
        "tangent":         [( 64,  32, 4, 2), ( 64,  32, 4, 2), ( 64,  16, 8, 2), ( 32,  16, 8, 1)],
    }},
    "sm_90": {4: _FLOAT32, 2: {
        "prefill":         [(128,  64, 8, 3), (128,  64, 8, 3), (128,  64, 8, 3), (128,  32, 8, 2)],
        "decode":          [( 64,  64, 4, 3), ( 64,  64, 4, 3), ( 64,  64, 4, 3), ( 32,  32, 4, 3)],
        "query_gradients": [(128,  64, 8, 3), (128,  64, 8, 3), (128,  64, 8, 3), ( 64,  32, 8, 2)],
        "key_gradients":   [( 64, 128, 8, 3), ( 32, 128, 8, 3), ( 32, 128, 8, 3), ( 32,  32, 8, 2)],
        "tangent":         [(128,  32, 8, 2), (128,  32, 8, 2), ( 64,  32, 8, 2), ( 32,  16, 8, 2)],
    }},
    "gfx942": {4: _FLOAT32, 2: {
        "prefill":         [(128,  64, 4, 1), (128,  64, 4, 1), (128,  64, 4, 1), ( 64,  32, 4, 1)],
        "decode":          [( 64,  64, 4, 1), ( 64,  64, 4, 1), ( 32,  64, 4, 1), ( 16,  32, 4, 1)],
        "query_gradients": [(128,  64, 4, 1), (128,  32, 4, 1), ( 64,  32, 4, 1), ( 32,  32, 4, 1)],
        "key_gradients":   [( 64, 128, 4, 1), ( 32, 128, 4, 1), ( 32,  64, 4, 1), ( 16,  32, 4, 1)],
        "tangent":         [(128,  32, 4, 1), (128,  32, 4, 1), ( 64,  32, 4, 1), ( 32,  16, 4, 1)],
    }},
}
# fmt: on


def choose(gpu: GpuFacts, kernel: str, element_size: int, head_dim: int, has_mask: bool) -> Config:
    # A GPU without a table takes that of its maker's with the least shared memory.
    table = TABLES.get(gpu.architecture) or TABLES["sm_86" if gpu.capability else "gfx942"]
    column = sum(head_dim > limit for limit in HEAD_DIMS)
    config = Config(*table[element_size][kernel][column])
    if has_mask:  # Its tiles pass through shared memory too.
        return config._replace(stages=min(config.stages, 2))
    return config
