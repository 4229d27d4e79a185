"""Loads tiles of keys and values: dense or paged, in the query's dtype or in 8 bits."""

import triton
import triton.language as tl

from sdpa._kernels.call import Call, View
from sdpa._kernels.sequences import Sequence, key_slots
from sdpa._kernels.tiles import address, load_tile
from sdpa._kernels.window import is_read


@triton.jit
def load_keys(
    call: Call,
    key_descriptor: tl.tensor_descriptor | None,
    value_descriptor: tl.tensor_descriptor | None,
    sequence: Sequence,
    head: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
    ON_EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The key and value tiles of a query head. Triton 3.6 takes no descriptor inside `call`."""
    key_head, value_head = head // call.heads_per_key, head // call.heads_per_value
    if key_descriptor is not None and value_descriptor is not None:
        key_tile = key_descriptor.load([sequence.key_batch, key_head, first_key, 0])
        value_tile = value_descriptor.load([sequence.key_batch, value_head, first_key, 0])
        key_tile = key_tile.reshape(KEYS, call.key.tile_width)
        value_tile = value_tile.reshape(KEYS, call.value.tile_width)
    else:
        keys = first_key + tl.arange(0, KEYS)
        key_tile = load_by_key(call, call.key, call.key_scales, sequence, key_head, keys, ON_EDGE)
        if call.values_are_keys:
            value_tile = key_tile
        else:
            value_tile = load_by_key(
                call, call.value, call.value_scales, sequence, value_head, keys, ON_EDGE
            )
    return key_tile, value_tile


@triton.jit
def load_by_key(
    call: Call,
    view: View,
    scales: View | None,
    sequence: Sequence,
    head: tl.tensor,
    keys: tl.tensor,
    ON_EDGE: tl.constexpr,
) -> tl.tensor:
    """From a tensor that lies as the keys do. The compiler merges the look-ups of equal pages."""
    present = is_read(call, sequence, keys) if ON_EDGE else tl.full(keys.shape, True, tl.int1)
    batch, slots = key_slots(call, sequence, keys, present)
    tile = load_tile(view, batch, head, slots, present)
    if scales is not None:
        factors = tl.load(address(scales, batch, head, slots), present, other=0.0)
        tile = _dequantize(call, tile, factors)
    return tile


@triton.jit
def _dequantize(call: Call, tile: tl.tensor, scales: tl.tensor) -> tl.tensor:
    if call.is_float8:
        # Only sm_89 and later can convert it. csrc/cpu/elements.h explains these steps.
        shifted = tile.to(tl.int16) << 7
        halves = (shifted ^ ((shifted + 0x80) & 0x4000)).to(tl.int16).to(tl.float16, bitcast=True)
        numbers = halves.to(tl.float32) * 256
    else:
        numbers = tile.to(tl.float32)
    # A sum of one term keeps this work before shared memory. After it, every warp would repeat it.
    return tl.sum((numbers * scales[:, None])[:, :, None], 2).to(call.query.data.dtype.element_ty)
