"""Tile shapes for each kernel and architecture. tuning.py may time the `candidates` beside them.

Each fits its architecture's shared memory with every option on, which the tests check by compiling
it. None has been chosen by timing.
"""

from functools import cache
from typing import Any, Literal, NamedTuple

from sdpa._core.gpu_facts import GpuFacts


class Config(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # Tiles in flight in the main loop.
    descriptors: bool = False  # Whether keys and values are loaded through tensor descriptors.


# For a compiler or a GPU on which a table's entry does not fit after all.
SMALLEST = Config(16, 16, 4, 1)

HEAD_DIMS = (32, 64, 128, 256)
MOST_DECODE_ROWS = 16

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
        # Not 64 by 128 at dim 32: Triton 3.6 miscompiles a like tile (triton-lang/triton#10573).
        "key_gradients":   [( 32, 128, 8, 3), ( 32, 128, 8, 3), ( 32, 128, 8, 3), ( 32,  32, 8, 2)],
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
# Beyond HEAD_DIMS there is only decode, in 16 bits.
_WIDE = {
    "sm_80": Config(32, 32, 8, 3),
    "sm_86": Config(16, 32, 4, 2),
    "sm_90": Config(32, 32, 8, 3),
    "gfx942": Config(16, 32, 4, 1),
}
# Hopper and Blackwell multiply tiles of at least this height with instructions of their own.
_TALL = 64
_HAS_TALL_PRODUCTS = range(90, 120)

# A mask is "ragged" if it is not aligned. Each of its elements then needs a pointer of its own.
Masking = Literal["none", "tiles", "ragged"]


@cache
def choose(
    gpu: GpuFacts,
    kernel: str,
    element_size: int,
    head_dim: int,
    mask: Masking,
    for_backward: bool,
    reads_bytes: bool = False,
) -> Config:
    # A GPU without a table takes that of its maker's with the least shared memory.
    architecture = gpu.architecture
    if architecture not in TABLES:
        architecture = "sm_86" if gpu.capability else "gfx942"
    if head_dim > HEAD_DIMS[-1]:
        config = _WIDE[architecture]
        if reads_bytes:  # Widening such long keys leaves no registers for more rows.
            config = config._replace(rows=SMALLEST.rows)
    else:
        column = sum(head_dim > limit for limit in HEAD_DIMS)
        entries = {
            name: Config(*row[column]) for name, row in TABLES[architecture][element_size].items()
        }
        config = entries[kernel]
        recomputed = kernel == "query_gradients" or (kernel == "prefill" and for_backward)
        if recomputed and gpu.capability in _HAS_TALL_PRODUCTS:
            config = _with_the_product_of(entries["key_gradients"], config, element_size)
    if mask != "none":  # Its tiles pass through shared memory too.
        config = config._replace(stages=min(config.stages, 2))
    is_cramped = kernel not in ("decode", "key_gradients") and gpu.capability not in (0, 90)
    if mask == "ragged" and is_cramped:
        config = _with_room_for_pointers(config, head_dim)
    return config


def _with_the_product_of(key_gradients: Config, config: Config, element_size: int) -> Config:
    """Backward must round each score as forward did, and two instructions might round otherwise."""
    height = key_gradients.rows if element_size == 4 else key_gradients.keys
    return config if height >= _TALL else config._replace(rows=min(config.rows, _TALL // 2))


def _with_room_for_pointers(config: Config, head_dim: int) -> Config:
    """Where the tensor cores' operands pass through registers, few are left."""
    scores_per_thread = 16 if head_dim <= 64 else 8
    keys = scores_per_thread * 32 * config.warps // config.rows
    return config._replace(keys=max(SMALLEST.keys, min(config.keys, keys)))


@cache
def candidates(
    gpu: GpuFacts, kernel: str, fixed: Config, head_dim: int, takes_descriptors: bool
) -> tuple[Config, ...]:
    """The table's entry and its neighbours, for 16 bits. A tile that is `_TALL` stays so."""
    # A program owns a band of rows, and steps through the keys, or the other way round.
    band, step = ("keys", "rows") if kernel == "key_gradients" else ("rows", "keys")
    entry: dict[str, Any] = fixed._asdict()
    # A longer step would give the tile that the table of sm_90 avoids.
    is_suspect = (gpu.capability, kernel) == (90, "key_gradients") and head_dim <= 32
    shapes = [fixed]
    if head_dim <= 128 and not is_suspect:
        shapes.append(fixed._replace(**{step: 2 * entry[step]}, stages=min(fixed.stages, 2)))
    described = [each._replace(descriptors=True) for each in shapes]
    if fixed.warps == 8 and entry[band] not in (_TALL, SMALLEST.rows):
        shapes.append(fixed._replace(**{band: entry[band] // 2}, warps=4))
    else:
        shapes.append(fixed._replace(stages=fixed.stages - 1 or 2))
    return (*shapes, *described) if takes_descriptors and gpu.capability >= 90 else (*shapes,)
