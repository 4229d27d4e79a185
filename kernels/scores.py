"""From `query . key` to what softmax sees: scale, softcap, ALiBi, score_mod, masks, window.

`heads`, `rows` and `keys` broadcast against the tile, so it may lie either way round. Scores stay
in natural units: times log2(e), a mask's `finfo.min` would overflow and hide its key.
"""

import triton
import triton.language as tl

from sdpa._core import functions
from sdpa._kernels.call import ALIGNMENT, Blocks, Call, View
from sdpa._kernels.capture_gradients import Cells
from sdpa._kernels.sequences import Sequence
from sdpa._kernels.tiles import address
from sdpa._kernels.window import is_visible

HIDDEN = tl.constexpr(float("-inf"))
_ALIGNMENT = tl.constexpr(ALIGNMENT)
HIDDEN_BLOCK, FULL_BLOCK = tl.constexpr(functions.HIDDEN), tl.constexpr(functions.FULL)


@triton.jit
def scale_and_cap(call: Call, products: tl.tensor) -> tl.tensor:
    scores = products * call.scale
    if call.softcap is not None:
        scores = call.softcap * _tanh(scores * (1 / call.softcap))
    return scores


@triton.jit
def grad_before_cap(
    call: Call,
    sequence: Sequence,
    capped: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    grad: tl.tensor,
    capture_cells: Cells | None,
) -> tl.tensor:
    """From the gradient of the final scores. On the way, it adds to those of the captures."""
    if call.score_mod is not None:
        # At a hidden score, and in the padding, a slope may be NaN.
        live = (grad != 0) & (rows < sequence.rows) & (keys < sequence.keys)
        scores = _with_alibi(call, sequence, capped, heads, rows, keys)
        grad = call.score_mod_gradient(
            call.operands, capture_cells, live, scores, grad, sequence.number, heads, rows, keys
        )
    if call.softcap is not None:
        tanh = capped * (1 / call.softcap)
        grad *= 1 - tanh * tanh
    return grad


@triton.jit
def bias_and_hide(
    call: Call,
    sequence: Sequence,
    scores: tl.tensor,
    mask: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    ON_EDGE: tl.constexpr,
) -> tl.tensor:
    """Hiding comes last, so it also hides the NaN of a function's fault.

    Load the `mask` tile before the product. Otherwise Triton may run the softmax in the layout of
    that load and not of the tensor cores, with many times the registers.
    """
    scores = _with_alibi(call, sequence, scores, heads, rows, keys)
    if call.score_mod is not None:
        scores = call.score_mod(call.operands, scores, sequence.number, heads, rows, keys)
    if call.mask is not None and mask.dtype.is_floating():
        scores += mask.to(tl.float32)
    if call.blocks is not None and (ON_EDGE or call.tile_lists is None):
        states = block_states(call.blocks, sequence, heads, rows, first_key, keys)
        shown, is_faulty = call.mask_mod(call.operands, sequence.number, heads, rows, keys)
        partial = tl.where(is_faulty, float("nan"), tl.where(shown, scores, HIDDEN))
        scores = tl.where(states == FULL_BLOCK, scores, partial)
        scores = tl.where(states == HIDDEN_BLOCK, HIDDEN, scores)
    if call.mask is not None:
        has_functions: tl.constexpr = call.score_mod is not None or call.blocks is not None
        if has_functions or not mask.dtype.is_floating():
            scores = tl.where(is_shown(mask), scores, HIDDEN)
    if ON_EDGE:
        visible = is_visible(call, sequence, rows, keys)
        if call.score_mod is not None:  # What it makes of absent rows must not reach dK and dV.
            visible = visible & (rows < sequence.rows)
        scores = tl.where(visible, scores, HIDDEN)
    return scores


@triton.jit
def is_shown(mask: tl.tensor) -> tl.tensor:
    return mask.to(tl.float32) != HIDDEN if mask.dtype.is_floating() else mask != 0


@triton.jit
def block_states(
    blocks: Blocks,
    sequence: Sequence,
    heads: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """The state of each score's block. Where no tile straddles blocks, one load serves a row."""
    columns = first_key if blocks.keys % keys.numel == 0 else keys
    inside = (rows < sequence.rows) & (columns < sequence.keys)
    states = mask_address(
        blocks.states, sequence, heads, rows // blocks.rows, columns // blocks.keys
    )
    return tl.load(states, inside, other=HIDDEN_BLOCK)


@triton.jit
def load_mask(
    mask: View | None, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """A tile of the mask or its tangent, with zeros outside the sequence."""
    tile = 0
    if mask is not None:
        inside = (rows < sequence.rows) & (keys < mask_width(mask, sequence))
        tile = tl.load(mask_address(mask, sequence, heads, rows, keys), inside, other=0)
    return tile


@triton.jit
def mask_width(mask: View, sequence: Sequence) -> tl.tensor:
    """The number of keys. Only if the compiler sees that it is round does it load runs of them."""
    return sequence.keys // _ALIGNMENT * _ALIGNMENT if mask.is_aligned else sequence.keys


@triton.jit
def mask_address(
    mask: View, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """A tile's pointers into the mask, its gradient or the states of its blocks."""
    return address(mask, sequence.number, heads, rows) + keys.to(tl.int64) * mask.column_stride


@triton.jit
def _with_alibi(
    call: Call,
    sequence: Sequence,
    scores: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    if call.alibi_slopes is not None:
        slopes = tl.load(address(call.alibi_slopes, sequence.number, heads, 0))
        scores -= slopes * distances(call, sequence, rows, keys)
    return scores


@triton.jit
def distances(call: Call, sequence: Sequence, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """From the diagonal."""
    return tl.abs((keys - (rows + sequence.shift)).to(tl.float32) - call.window.diagonal)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the closed form cancels, and a large softcap would magnify its error."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))
