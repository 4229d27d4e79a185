"""The tangent of forward: one program for each tile of query rows.

With `tS` the tangent of the scores, and `tV` that of the values:

    tLSE = sum(P * tS),   tO = (P * tS) V + P tV - tLSE * O

It runs the online softmax again, because forward's may come from a kernel that rounds otherwise.
"""

import triton
import triton.language as tl

from sdpa._kernels.call import Call, Results, Tangents, View
from sdpa._kernels.dropout import kept_weights
from sdpa._kernels.forward import add_remainders, origin, store_rows
from sdpa._kernels.keys import load_by_key, load_keys
from sdpa._kernels.scores import HIDDEN, bias_and_hide, distances, load_mask, scale_and_cap
from sdpa._kernels.sequences import Sequence, find_sequence
from sdpa._kernels.tiles import address, load_tile, program_place
from sdpa._kernels.window import count_tiles, tile_at, walk_keys, without_masked_tiles


@triton.jit
def tangent(
    call: Call,
    key_descriptor: tl.tensor_descriptor | None,
    value_descriptor: tl.tensor_descriptor | None,
    tangents: Tangents,
    out: View,
    results: Results,
    tangent_lse: View,
    tiles: int,
    ADDS_REMAINDERS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`results.out` gets the tangent of `out`."""
    tile, head, number = program_place(tiles, call.heads)
    sequence = find_sequence(call, number)
    band = tiles - 1 - tile
    if band * ROWS >= sequence.rows:
        return
    rows = band * ROWS + tl.arange(0, ROWS)
    heads = tl.broadcast_to(head, (ROWS,))
    batch, places, present = sequence.query_batch, sequence.first_row + rows, rows < sequence.rows
    query_tile = load_tile(call.query, batch, head, places, present)
    if tangents.query is not None:
        moved_queries = load_tile(tangents.query, batch, head, places, present)
    key_head, value_head = head // call.heads_per_key, head // call.heads_per_value
    walk = walk_keys(call, sequence, band * ROWS, band * ROWS + ROWS, KEYS)
    walk = without_masked_tiles(call, walk, sequence, head, band)

    # Each row starts out having seen its sink. No sum is divided by `row_sum` until the end.
    row_max, moved_sum = tl.full((ROWS,), HIDDEN, tl.float32), tl.zeros((ROWS,), tl.float32)
    if call.sinks is not None:
        row_max = tl.load(address(call.sinks, 0, heads, 0))
    row_sum = tl.exp(row_max - origin(row_max))
    if tangents.sinks is not None:
        moved_sum = tl.where(row_sum == 0, 0.0, tl.load(address(tangents.sinks, 0, heads, 0)))
    # The terms are rounded before they multiply the values. The values' mean cancels only if `out`
    # is multiplied by the sum of the same rounded terms, unless their remainders are added.
    rounded_sum = moved_sum
    weighted = tl.zeros((ROWS, call.value.tile_width), tl.float32)

    for on_edge in tl.static_range(2):
        for step in range(count_tiles(walk, on_edge)):
            first_key = tile_at(call, walk, step, on_edge) * KEYS
            keys = first_key + tl.arange(0, KEYS)
            key_tile, value_tile = load_keys(
                call, key_descriptor, value_descriptor, sequence, head, first_key, KEYS, on_edge
            )
            place = heads[:, None], rows[:, None], keys[None, :]
            mask = load_mask(call.mask, sequence, *place)
            moved_mask = load_mask(tangents.mask, sequence, *place)

            products = tl.dot(query_tile, key_tile.T, input_precision=call.precision)
            capped = scale_and_cap(call, products)
            scores = bias_and_hide(
                call, sequence, capped, mask, place[0], place[1], first_key, place[2], on_edge
            )
            moved = tl.zeros((ROWS, KEYS), tl.float32)
            if tangents.query is not None:
                moved = tl.dot(moved_queries, key_tile.T, moved, input_precision=call.precision)
            if tangents.key is not None:
                moved_keys = load_by_key(
                    call, tangents.key, None, sequence, key_head, keys, on_edge
                )
                moved = tl.dot(query_tile, moved_keys.T, moved, input_precision=call.precision)
            moved = _tangent_of_scores(call, tangents, sequence, moved, capped, *place)
            if tangents.mask is not None:
                moved += moved_mask.to(tl.float32)

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            rescale = tl.exp(row_max - origin(new_max))
            weights = tl.exp(scores - origin(new_max)[:, None])
            terms = tl.where(weights == 0, 0.0, weights * moved)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
            moved_sum = moved_sum * rescale + tl.sum(terms, 1)
            rounded = terms.to(value_tile.dtype)
            rounded_sum = rounded_sum * rescale + tl.sum(rounded.to(tl.float32), 1)

            if call.dropout is not None:
                kept = kept_weights(call.dropout, sequence, place[0], place[1], first_key, KEYS)
                weights = tl.where(kept, weights, 0.0)
                terms = tl.where(kept, terms, 0.0)
                rounded = terms.to(value_tile.dtype)
            weighted *= rescale[:, None]
            weighted = tl.dot(rounded, value_tile, weighted, input_precision=call.precision)
            if ADDS_REMAINDERS:
                weighted = add_remainders(call, terms, value_tile, weighted)
            if tangents.value is not None:
                moved_values = load_by_key(
                    call, tangents.value, None, sequence, value_head, keys, on_edge
                )
                narrow = weights.to(value_tile.dtype)
                weighted = tl.dot(narrow, moved_values, weighted, input_precision=call.precision)
                if ADDS_REMAINDERS:
                    weighted = add_remainders(call, weights, moved_values, weighted)

    if call.dropout is not None:
        weighted *= call.dropout.keep_scale
    terms_sum = moved_sum if ADDS_REMAINDERS else rounded_sum
    weighted -= terms_sum[:, None] * load_tile(out, batch, head, places, present).to(tl.float32)
    normalizer = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    moved_out = weighted * normalizer[:, None]
    store_rows(results, sequence, batch, heads, rows, moved_out, row_max, row_sum)
    tl.store(address(tangent_lse, batch, heads, places), moved_sum * normalizer, present)


@triton.jit
def _tangent_of_scores(
    call: Call,
    tangents: Tangents,
    sequence: Sequence,
    moved_products: tl.tensor,
    capped: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    moved = moved_products * call.scale
    if call.softcap is not None:
        tanh = capped * (1 / call.softcap)
        moved *= 1 - tanh * tanh
    if tangents.alibi_slopes is not None:
        slopes = tl.load(address(tangents.alibi_slopes, sequence.number, heads, 0))
        moved -= slopes * distances(call, sequence, rows, keys)
    return moved
