"""What a kernel is told about one call. docs/ops.md gives the meaning of each field.

Triton compiles a kernel for the *structure* of these tuples, so an option that is None, or a
`tl.constexpr`, is settled at compile time and costs nothing where it is off.

A tuple holds either tuples or single values. One with both must end in a `tl.constexpr`, as `Call`
does: otherwise Triton 3.6 forgets the constants of the inner tuples.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl

ALIGNMENT = 16  # The only multiple that Triton tells apart: of bytes in an address, or of a number.


class View(NamedTuple):
    """A (batch, head, row, column) tensor. Strides count elements, and are 0 to broadcast."""

    data: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int
    width: tl.constexpr  # Of a tensor that is read in whole rows: the number of columns,
    tile_width: tl.constexpr  # and the power of two that holds them.
    is_aligned: tl.constexpr  # One of the last two strides is 1, and all else keeps ALIGNMENT.


# From a tuple of its fields, in half the time of the constructor.
view_of: Callable[[tuple[Any, ...]], View] = partial(tuple.__new__, View)


class Window(NamedTuple):
    """Row `i` sees the keys from `i + lowest` to `i + highest`. None is unbounded."""

    lowest: int | None
    highest: int | None
    diagonal: float  # For ALiBi. The two above include it.
    bottom_right: tl.constexpr  # Whether `i` counts from its sequence's `keys - rows`.


class Dropout(NamedTuple):
    seed: tl.tensor
    threshold: int  # A weight is kept when its 16 random bits are at least this.
    keep_scale: float
    # Where Philox's counter starts, word by word.
    first_block: int
    row_offset: int
    head_offset: int
    batch_offset: int
    first_lane: tl.constexpr  # Which of its block's eight numbers belongs to key 0.


class Pages(NamedTuple):
    table: tl.tensor  # contiguous (sequences, per_sequence)
    per_sequence: int
    size: tl.constexpr


class Blocks(NamedTuple):
    states: View  # Whether each block is hidden, partial or full.
    rows: tl.constexpr
    keys: tl.constexpr


class TileLists(NamedTuple):
    """What tile_lists.py wrote. A list is two counts, of inner and of all tiles, and the tiles."""

    entries: tl.tensor
    sequence_stride: int
    group_stride: int
    band_stride: int


class Call(NamedTuple):
    query: View
    key: View
    value: View
    # The columns beyond `query` and `key`, where one power of two would be too wide for all.
    query_tail: View | None
    key_tail: View | None
    key_scales: View | None  # With these, the keys and values are bytes, read as int8.
    value_scales: View | None
    heads: int
    heads_per_key: int
    heads_per_value: int
    rows: int
    keys: int
    places: tl.tensor | None  # What `locate_sequences` wrote. None if each entry is a sequence.
    pages: Pages | None
    scale: float
    softcap: float | None
    alibi_slopes: View | None  # (sequence, head)
    mask: View | None  # Bytes if boolean.
    window: Window
    sinks: View | None  # (any, head)
    dropout: Dropout | None
    blocks: Blocks | None
    tile_lists: TileLists | None  # None if the loops visit all that the window leaves.
    # translation.py writes these three functions, and they alone read `operands`.
    operands: tuple[Any, ...] | None
    score_mod: triton.JITFunction | None
    mask_mod: triton.JITFunction  # None without `blocks`.
    score_mod_gradient: triton.JITFunction  # None without a `score_mod`.
    values_are_keys: tl.constexpr  # Whether `value` is `key`, scales and all.
    is_float8: tl.constexpr  # Whether those bytes hold float8_e4m3fn.
    precision: tl.constexpr  # How `tl.dot` multiplies float32.


class Combination(NamedTuple):
    """All that `combine` reads of a `Call`. The rest would cost launch time, and variants."""

    heads: int
    rows: int
    keys: int
    places: tl.tensor | None
    window: Window
    sinks: View | None
    dropout: Dropout | None


class Results(NamedTuple):
    out: View
    row_max: View | None  # Both None if nobody will read them.
    row_sum: View | None
    end: tl.constexpr = tl.constexpr(0)  # See above.


class Tangents(NamedTuple):
    """In the order of `options.DIFFERENTIABLE`. None is zero."""

    query: View | None
    key: View | None
    value: View | None
    mask: View | None
    sinks: View | None
    alibi_slopes: View | None
    end: tl.constexpr = tl.constexpr(0)  # See above.


class Gradients(NamedTuple):
    out: View
    query: View
    key: View
    value: View
    delta: View  # Each row's `grad_out . out - grad_lse`: the term that softmax subtracts.
