"""FlashAttention-2's forward pass: one program for each tile of query rows."""

import triton
import triton.language as tl

from sdpa._kernels.call import Call, Combination, Results
from sdpa._kernels.dropout import kept_weights
from sdpa._kernels.keys import load_by_key, load_keys
from sdpa._kernels.scores import HIDDEN, bias_and_hide, load_mask, scale_and_cap
from sdpa._kernels.sequences import Sequence, find_sequence
from sdpa._kernels.tiles import address, load_tile, program_place, store_tile
from sdpa._kernels.window import (
    Walk,
    count_tiles,
    tile_at,
    walk_keys,
    without_masked_tiles,
)


@triton.jit
def prefill(
    call: Call,
    key_descriptor: tl.tensor_descriptor | None,
    value_descriptor: tl.tensor_descriptor | None,
    results: Results,
    tiles: int,
    SUMS_ROUNDED: tl.constexpr,
    ADDS_REMAINDERS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, head, number = program_place(tiles, call.heads)
    sequence = find_sequence(call, number)
    band = tiles - 1 - tile  # Causal rows get longer, so the last go first.
    first_row = band * ROWS
    if first_row >= sequence.rows:
        return
    rows = first_row + tl.arange(0, ROWS)
    heads = tl.broadcast_to(head, (ROWS,))
    walk = walk_keys(call, sequence, first_row, first_row + ROWS, KEYS)
    walk = without_masked_tiles(call, walk, sequence, head, band)
    weighted, row_max, row_sum = attend(
        call,
        key_descriptor,
        value_descriptor,
        sequence,
        head,
        heads,
        rows,
        walk,
        KEYS,
        SUMS_ROUNDED,
        ADDS_REMAINDERS,
    )
    finish(call, results, sequence, heads, rows, weighted, row_max, row_sum)


@triton.jit
def attend(
    call: Call,
    key_descriptor: tl.tensor_descriptor | None,
    value_descriptor: tl.tensor_descriptor | None,
    sequence: Sequence,
    head: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    walk: Walk,
    KEYS: tl.constexpr,
    SUMS_ROUNDED: tl.constexpr,
    ADDS_REMAINDERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Online softmax of the queries at (`heads`, `rows`), which share `head`'s keys and values.

    Weights that are rounded to 16 bits no longer add up to `row_sum`, which shifts the output by a
    share of the values' mean. That hides in the output's own rounding, but does not cancel in
    backward. SUMS_ROUNDED corrects it. Gradients that cancel further need ADDS_REMAINDERS
    instead: what rounding takes off the weights multiplies the values too.
    """
    batch, places, present = sequence.query_batch, sequence.first_row + rows, rows < sequence.rows
    query_tile = load_tile(call.query, batch, heads, places, present)
    if call.query_tail is not None:
        query_tail = load_tile(call.query_tail, batch, heads, places, present)
    row_max = tl.full(rows.shape, HIDDEN, tl.float32)
    row_sum = tl.zeros(rows.shape, tl.float32)
    rounded_sum = tl.zeros(rows.shape, tl.float32)
    weighted = tl.zeros((rows.shape[0], call.value.tile_width), tl.float32)
    heads, rows = heads[:, None], rows[:, None]

    for on_edge in tl.static_range(2):
        for step in range(count_tiles(walk, on_edge)):
            first_key = tile_at(call, walk, step, on_edge) * KEYS
            keys = first_key + tl.arange(0, KEYS)
            key_tile, value_tile = load_keys(
                call, key_descriptor, value_descriptor, sequence, head, first_key, KEYS, on_edge
            )
            mask = load_mask(call.mask, sequence, heads, rows, keys[None, :])

            products = tl.dot(query_tile, key_tile.T, input_precision=call.precision)
            if call.key_tail is not None:
                key_head = head // call.heads_per_key
                key_tail = load_by_key(
                    call, call.key_tail, call.key_scales, sequence, key_head, keys, on_edge
                )
                products = tl.dot(query_tail, key_tail.T, products, input_precision=call.precision)
            scores = scale_and_cap(call, products)
            scores = bias_and_hide(
                call, sequence, scores, mask, heads, rows, first_key, keys[None, :], on_edge
            )

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            rescale = tl.exp(row_max - origin(new_max))
            weights = tl.exp(scores - origin(new_max)[:, None])
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
            if SUMS_ROUNDED:
                rounded = weights.to(value_tile.dtype).to(tl.float32)
                rounded_sum = rounded_sum * rescale + tl.sum(rounded, 1)

            if call.dropout is not None:
                kept = kept_weights(call.dropout, sequence, heads, rows, first_key, KEYS)
                weights = tl.where(kept, weights, 0.0)
            weighted = tl.dot(
                weights.to(value_tile.dtype),
                value_tile,
                weighted * rescale[:, None],
                input_precision=call.precision,
            )
            if ADDS_REMAINDERS:
                weighted = add_remainders(call, weights, value_tile, weighted)
    if SUMS_ROUNDED:
        weighted *= tl.where(rounded_sum == 0, 0.0, row_sum / rounded_sum)[:, None]
    return weighted, row_max, row_sum


@triton.jit
def add_remainders(
    call: Call, weights: tl.tensor, values: tl.tensor, weighted: tl.tensor
) -> tl.tensor:
    """Adds the product of the values with what rounding to their dtype takes off the weights."""
    remainders = (weights - weights.to(values.dtype).to(tl.float32)).to(values.dtype)
    return tl.dot(remainders, values, weighted, input_precision=call.precision)


@triton.jit
def origin(row_max: tl.tensor) -> tl.tensor:
    """What to subtract before `exp`: the maximum, unless the row has seen nothing yet."""
    return tl.where(row_max == HIDDEN, 0.0, row_max)


@triton.jit
def finish(
    call: Call | Combination,
    results: Results,
    sequence: Sequence,
    heads: tl.tensor,
    rows: tl.tensor,
    weighted: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    """Adds the sinks, normalises and stores."""
    factor = 1.0 if call.dropout is None else call.dropout.keep_scale
    if call.sinks is not None:
        sinks = tl.load(address(call.sinks, 0, heads, 0))
        new_max = tl.maximum(row_max, sinks)
        rescale = tl.exp(row_max - origin(new_max))
        row_max, row_sum = new_max, row_sum * rescale + tl.exp(sinks - origin(new_max))
        factor *= rescale
    out = weighted * tl.where(row_sum == 0, 0.0, factor / row_sum)[:, None]
    store_rows(results, sequence, sequence.query_batch, heads, rows, out, row_max, row_sum)


@triton.jit
def store_rows(
    results: Results,
    sequence: Sequence,
    batch: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    present, rows = rows < sequence.rows, sequence.first_row + rows
    store_tile(results.out, batch, heads, rows, present, out)
    if results.row_max is not None:
        tl.store(address(results.row_max, batch, heads, rows), row_max, present)
        tl.store(address(results.row_sum, batch, heads, rows), row_sum, present)
