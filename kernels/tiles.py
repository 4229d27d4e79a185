"""Moves tiles between memory and registers. Offsets are 64-bit; indices need not be."""

import triton
import triton.language as tl

from sdpa._kernels.call import View


@triton.jit
def address(view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Of column 0. The three indices broadcast against each other."""
    matrix = (
        tl.cast(batch, tl.int64) * view.batch_stride + tl.cast(head, tl.int64) * view.head_stride
    )
    return view.data + matrix + tl.cast(row, tl.int64) * view.row_stride


@triton.jit
def load_tile(
    view: View, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """(rows, tile_width), with zeros in the padding and in the rows that are not `present`."""
    pointers, inside = _tile(view, address(view, batch, head, rows), present)
    return tl.load(pointers, inside, other=0)


@triton.jit
def store_tile(
    view: View,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    tile: tl.tensor,
) -> None:
    pointers, inside = _tile(view, address(view, batch, head, rows), present)
    tl.store(pointers, tile.to(view.data.dtype.element_ty), inside)


@triton.jit
def _tile(view: View, row_starts: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    columns = tl.arange(0, view.tile_width)[None, :]
    inside = present[:, None]
    if view.width != view.tile_width:
        inside = inside & (columns < view.width)
    return row_starts[:, None] + columns.to(tl.int64) * view.column_stride, inside


@triton.jit
def program_place(inner: tl.tensor, middle: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's indices, innermost first. Grids are flat: CUDA's y and z end at 65,535."""
    program = tl.program_id(0)
    return program % inner, program // inner % middle, program // inner // middle
