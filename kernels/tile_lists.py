"""Lists the tiles that a mask or a block mask leaves, so that the loops never meet the others.

A test inside a loop would stop Triton from fetching the next tiles ahead. So two small kernels run
first: one marks every tile that the window reaches, and one packs each *band's* marks into a list.
A band is the tiles of one program: those of its query rows, or in `key_gradients` of its keys.
"""

import torch
import triton
import triton.language as tl

from sdpa._core.checks import count_sequences
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem
from sdpa._kernels import variants
from sdpa._kernels.call import Call, TileLists
from sdpa._kernels.configs import Config
from sdpa._kernels.describe import most_keys, most_rows
from sdpa._kernels.scores import (
    FULL_BLOCK,
    HIDDEN_BLOCK,
    block_states,
    is_shown,
    load_mask,
    mask_address,
)
from sdpa._kernels.sequences import Sequence, find_sequence
from sdpa._kernels.tiles import program_place
from sdpa._kernels.window import LIST_HEADER, for_each_head, is_visible, walk_keys, walk_rows

_MOST_ENTRIES = 2**31 - 1  # Beyond it no tile is skipped.
_MARKS_PER_STEP = tl.constexpr(256)
_SKIPPED = tl.constexpr(-1)  # Any other mark is twice a tile's number, plus one for an edge tile.


def list_tiles(
    problem: Problem, call: Call, config: Config, bands: int, group: int, by_key: bool
) -> TileLists | None:
    """For a kernel whose programs each take a band of `group` heads."""
    if call.mask is None and call.blocks is None:
        return None
    masks = [] if call.mask is None else [call.mask]
    masks += [] if call.blocks is None else [call.blocks.states]
    by_sequence = problem.has_sequences() or any(each.batch_stride for each in masks)
    sequences = count_sequences(problem) if by_sequence else 1
    groups = call.heads // group if any(each.head_stride for each in masks) else 1
    reach = _most_tiles(problem, config, by_key) * (group if by_key else 1)
    count, length = sequences * groups * bands, LIST_HEADER.value + reach
    if count * reach == 0 or count * length > _MOST_ENTRIES:
        return None

    marks = problem.query.new_empty((count, reach), dtype=torch.int32)
    entries = marks.new_empty((count, length))
    if problem.functions is not None:  # One compiled kernel then serves all functions.
        call = call._replace(operands=None, score_mod=None, mask_mod=None, score_mod_gradient=None)
    tile = {"GROUP": group, "BY_KEY": by_key, "ROWS": config.rows, "KEYS": config.keys}
    variants.launch(mark_tiles, count * reach, call, marks, reach, bands, groups, **tile)
    variants.launch(pack_marks, count, marks, entries, reach)
    sequence_stride = groups * bands * length if sequences > 1 else 0
    return TileLists(entries, sequence_stride, bands * length if groups > 1 else 0, length)


def _most_tiles(problem: Problem, config: Config, by_key: bool) -> int:
    """That the window lets one band reach."""
    length = most_rows(problem) if by_key else most_keys(problem)
    tile, band = (config.rows, config.keys) if by_key else (config.keys, config.rows)
    if UNBOUNDED not in (problem.window_left, problem.window_right):
        length = min(length, problem.window_left + problem.window_right + band + tile)
    return -(-length // tile)


@triton.jit
def mark_tiles(
    call: Call,
    marks: tl.tensor,
    reach: int,
    bands: int,
    groups: int,
    GROUP: tl.constexpr,
    BY_KEY: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile. It numbers tiles, and folds heads, as the attention kernels do."""
    piece, group, number = program_place(reach * bands, groups)
    band, step = piece // reach, piece % reach
    sequence = find_sequence(call, number)
    if BY_KEY:
        first_key = band * KEYS
        walk = for_each_head(walk_rows(call, sequence, first_key, first_key + KEYS, ROWS), GROUP)
        tile = walk.begin + step
        first_head, first_row = group * GROUP + tile % GROUP, tile // GROUP * ROWS
        heads, rows = first_head, first_row + tl.arange(0, ROWS)[:, None]
    else:
        first_head, first_row = group * GROUP + band * ROWS % GROUP, band * ROWS // GROUP
        walk = walk_keys(call, sequence, first_row, tl.cdiv((band + 1) * ROWS, GROUP), KEYS)
        tile = walk.begin + step
        first_key, folded = tile * KEYS, band * ROWS + tl.arange(0, ROWS)[:, None]
        heads, rows = group * GROUP + folded % GROUP, folded // GROUP
    keys = first_key + tl.arange(0, KEYS)[None, :]

    is_needed = (tile < walk.end) & (first_row < sequence.rows) & (first_key < sequence.keys)
    is_edge = (tile < walk.inner_begin) | (tile >= walk.inner_end)
    if call.blocks is not None:
        states = block_states(call.blocks, sequence, heads, rows, first_key, keys)
        is_needed &= _any(states != HIDDEN_BLOCK)
        is_edge |= _any((states != FULL_BLOCK) & (rows < sequence.rows))
    if call.mask is not None:  # noqa: SIM102  This test is the compiler's, and the next the GPU's.
        if is_needed:
            # A first score that shows settles it, so a bias that hides nothing is not read twice.
            corner = mask_address(call.mask, sequence, first_head, first_row, first_key)
            if not is_shown(tl.load(corner)):
                is_needed = _mask_shows_any(call, sequence, heads, rows, keys)
    mark = tl.where(is_needed, 2 * tile + is_edge.to(tl.int32), _SKIPPED)
    tl.store(marks + tl.program_id(0), mark)


@triton.jit
def pack_marks(marks: tl.tensor, entries: tl.tensor, reach: int) -> None:
    """One program for each band. Its list has the inner tiles and then the edge tiles, in order."""
    own_marks = marks + tl.program_id(0) * reach
    header = entries + tl.program_id(0) * (LIST_HEADER + reach)
    count = 0
    for on_edge in tl.static_range(2):
        for first in range(0, reach, _MARKS_PER_STEP):
            steps = first + tl.arange(0, _MARKS_PER_STEP)
            mark = tl.load(own_marks + steps, steps < reach, other=_SKIPPED)
            is_listed = (mark != _SKIPPED) & (mark & 1 == on_edge)
            ranks = tl.cumsum(is_listed.to(tl.int32), 0) - 1
            tl.store(header + LIST_HEADER + count + ranks, mark >> 1, is_listed)
            count += tl.sum(is_listed.to(tl.int32))
        tl.store(header + on_edge, count)


@triton.jit
def _mask_shows_any(
    call: Call, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    visible = (rows < sequence.rows) & is_visible(call, sequence, rows, keys)
    mask = load_mask(call.mask, sequence, heads, rows, keys)
    return _any(visible & is_shown(mask))


@triton.jit
def _any(tile: tl.tensor) -> tl.tensor:
    return tl.max(tile.to(tl.int32)) != 0
