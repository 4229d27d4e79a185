"""The backward pass, as two kernels that each recompute the weights and own what they write.

    grad_scores = weights * (grad_out . value - delta)
    grad_query = grad_scores . key      grad_key = grad_scores^T . query
    grad_value = weights^T . grad_out

That takes seven matrix products where one kernel with atomics takes five, and is repeatable.
`query_gradients` runs first, because it also leaves each row's `delta`.
"""

import triton
import triton.language as tl

from sdpa._kernels.call import Call, Gradients, Results, View
from sdpa._kernels.capture_gradients import Cells
from sdpa._kernels.dropout import kept_weights
from sdpa._kernels.keys import load_keys
from sdpa._kernels.mask_gradient import add_to_mask_gradient
from sdpa._kernels.scores import bias_and_hide, grad_before_cap, load_mask, scale_and_cap
from sdpa._kernels.sequences import find_sequence
from sdpa._kernels.tiles import address, load_tile, program_place, store_tile
from sdpa._kernels.window import (
    count_tiles,
    for_each_head,
    tile_at,
    walk_keys,
    walk_rows,
    without_masked_tiles,
)


@triton.jit
def query_gradients(
    call: Call,
    key_descriptor: tl.tensor_descriptor | None,
    value_descriptor: tl.tensor_descriptor | None,
    saved: Results,
    grads: Gradients,
    grad_lse: View | None,
    grad_mask: View | None,
    row_period: int | None,
    key_period: int | None,
    grad_sinks: View | None,
    capture_cells: Cells | None,
    tiles: int,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile of query rows. It adds to `grad_mask` and `capture_cells`, and
    leaves each row's share of the sinks' gradient in `grad_sinks`.
    """
    tile, head, number = program_place(tiles, call.heads)
    sequence = find_sequence(call, number)
    band = tiles - 1 - tile
    first_row = band * ROWS
    if first_row >= sequence.rows:
        return
    rows = first_row + tl.arange(0, ROWS)
    batch, places, present = sequence.query_batch, sequence.first_row + rows, rows < sequence.rows
    query_tile = load_tile(call.query, batch, head, places, present)
    grad_out = load_tile(grads.out, batch, head, places, present)
    row_max, inverse_sum = _load_softmax(saved, batch, head, places, present)

    out = load_tile(saved.out, batch, head, places, present)
    delta = tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(address(grad_lse, batch, head, places), present, other=0.0)
    tl.store(address(grads.delta, batch, head, places), delta, present)
    if call.sinks is not None:  # A sink is a key whose value is zero.
        sink_weight = tl.exp(tl.load(address(call.sinks, 0, head, 0)) - row_max) * inverse_sum
        tl.store(address(grad_sinks, batch, head, places), -sink_weight * delta, present)

    grad_query = tl.zeros(query_tile.shape, tl.float32)
    walk = walk_keys(call, sequence, first_row, first_row + ROWS, KEYS)
    walk = without_masked_tiles(call, walk, sequence, head, band)
    rows = rows[:, None]
    for on_edge in tl.static_range(2):
        for step in range(count_tiles(walk, on_edge)):
            first_key = tile_at(call, walk, step, on_edge) * KEYS
            keys = first_key + tl.arange(0, KEYS)
            key_tile, value_tile = load_keys(
                call, key_descriptor, value_descriptor, sequence, head, first_key, KEYS, on_edge
            )
            mask = load_mask(call.mask, sequence, head, rows, keys[None, :])

            products = tl.dot(query_tile, key_tile.T, input_precision=call.precision)
            capped = scale_and_cap(call, products)
            scores = bias_and_hide(
                call, sequence, capped, mask, head, rows, first_key, keys[None, :], on_edge
            )
            weights = tl.exp(scores - row_max[:, None]) * inverse_sum[:, None]

            grad_weights = tl.dot(grad_out, value_tile.T, input_precision=call.precision)
            if call.dropout is not None:
                kept = kept_weights(call.dropout, sequence, head, rows, first_key, KEYS)
                grad_weights = tl.where(kept, grad_weights * call.dropout.keep_scale, 0.0)
            grad_scores = weights * (grad_weights - delta[:, None])
            if grad_mask is not None:
                add_to_mask_gradient(
                    call,
                    grad_mask,
                    row_period,
                    key_period,
                    sequence,
                    head,
                    rows,
                    keys[None, :],
                    grad_scores,
                    on_edge,
                )
            grad_scores = grad_before_cap(
                call, sequence, capped, head, rows, keys[None, :], grad_scores, capture_cells
            ).to(key_tile.dtype)
            grad_query = tl.dot(grad_scores, key_tile, grad_query, input_precision=call.precision)
    store_tile(grads.query, batch, head, places, present, grad_query * call.scale)


@triton.jit
def key_gradients(
    call: Call,
    key_descriptor: tl.tensor_descriptor | None,
    value_descriptor: tl.tensor_descriptor | None,
    saved: Results,
    grads: Gradients,
    tiles: int,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each key tile and each GROUP of query heads that share keys and values.

    Tiles lie keys by rows here, which is how the two gradient products want them.
    """
    tile, group, number = program_place(tiles, call.heads // GROUP)
    sequence = find_sequence(call, number)
    first_key = tile * KEYS
    if first_key >= sequence.keys:
        return
    keys = first_key + tl.arange(0, KEYS)
    key_tile, value_tile = load_keys(
        call, key_descriptor, value_descriptor, sequence, group * GROUP, first_key, KEYS, True
    )

    grad_key = tl.zeros(key_tile.shape, tl.float32)
    grad_value = tl.zeros(value_tile.shape, tl.float32)
    walk = for_each_head(walk_rows(call, sequence, first_key, first_key + KEYS, ROWS), GROUP)
    walk = without_masked_tiles(call, walk, sequence, group, tile)
    batch = sequence.query_batch
    for on_edge in tl.static_range(2):
        for step in range(count_tiles(walk, on_edge)):
            folded = tile_at(call, walk, step, on_edge)
            head = group * GROUP + folded % GROUP
            rows = folded // GROUP * ROWS + tl.arange(0, ROWS)
            places = sequence.first_row + rows
            present = rows < sequence.rows if on_edge else tl.full((ROWS,), True, tl.int1)
            query_tile = load_tile(call.query, batch, head, places, present)
            grad_out = load_tile(grads.out, batch, head, places, present)
            row_max, inverse_sum = _load_softmax(saved, batch, head, places, present)
            delta = tl.load(address(grads.delta, batch, head, places), present, other=0.0)
            mask = load_mask(call.mask, sequence, head, rows[None, :], keys[:, None])

            capped = scale_and_cap(call, _transposed_products(call, query_tile, key_tile))
            scores = bias_and_hide(
                call, sequence, capped, mask, head, rows[None, :], first_key, keys[:, None], on_edge
            )
            weights = tl.exp(scores - row_max[None, :]) * inverse_sum[None, :]

            used_weights = weights
            grad_weights = tl.dot(value_tile, grad_out.T, input_precision=call.precision)
            if call.dropout is not None:
                kept = kept_weights(call.dropout, sequence, head, rows[:, None], first_key, KEYS).T
                used_weights = tl.where(kept, weights, 0.0)
                grad_weights = tl.where(kept, grad_weights * call.dropout.keep_scale, 0.0)
            used_weights = used_weights.to(grad_out.dtype)
            grad_value = tl.dot(used_weights, grad_out, grad_value, input_precision=call.precision)
            grad_scores = weights * (grad_weights - delta[None, :])
            grad_scores = grad_before_cap(
                call, sequence, capped, head, rows[None, :], keys[:, None], grad_scores, None
            ).to(query_tile.dtype)
            grad_key = tl.dot(grad_scores, query_tile, grad_key, input_precision=call.precision)

    if call.dropout is not None:
        grad_value *= call.dropout.keep_scale
    slots, in_use = sequence.first_key + keys, keys < sequence.keys
    store_tile(grads.key, sequence.key_batch, group, slots, in_use, grad_key * call.scale)
    store_tile(grads.value, sequence.key_batch, group, slots, in_use, grad_value)


@triton.jit
def _load_softmax(
    saved: Results, batch: tl.tensor, head: tl.tensor, places: tl.tensor, present: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`row_max` and `1 / row_sum`, such that an empty or absent row weighs every key zero."""
    row_max = tl.load(address(saved.row_max, batch, head, places), present, other=0.0)
    row_sum = tl.load(address(saved.row_sum, batch, head, places), present, other=0.0)
    is_empty = row_sum == 0
    return tl.where(is_empty, float("inf"), row_max), tl.where(is_empty, 0.0, 1 / row_sum)


@triton.jit
def _transposed_products(call: Call, query_tile: tl.tensor, key_tile: tl.tensor) -> tl.tensor:
    """`key . query`, rounded as in forward: `exp` would magnify any difference in a large score."""
    if call.precision == "tf32x3":  # Its three partial products are not symmetric.
        products = tl.dot(query_tile, key_tile.T, input_precision=call.precision).T
    else:
        products = tl.dot(key_tile, query_tile.T, input_precision=call.precision)
    return products
