// A float32 tile in the registers of a whole thread block, laid out as tensor cores produce it.
#pragma once

#include "cuda/shared_tile.cuh"

namespace sdpa::cuda {

// The tile's 16 x 16 blocks are dealt in turn to a grid of warps. Of each block a thread holds two
// rows by four columns, so its values form a small matrix of their own: `values[r][c]` is the
// tile's element (row(r), column(c)).
template <int kRows, int kColumns, int kWarpsDown, int kWarpsAcross>
struct Fragment {
  static constexpr int kRowStride = kBlockSide * kWarpsDown;  // Between one warp's blocks.
  static constexpr int kColumnStride = kBlockSide * kWarpsAcross;
  static_assert(kRows % kRowStride == 0 && kColumns % kColumnStride == 0);
  static_assert(cute::has_single_bit(unsigned{kWarpsDown * kWarpsAcross}), "see Cursor::at");

  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpSize;
  static constexpr int kBlocksDown = kRows / kRowStride, kBlocksAcross = kColumns / kColumnStride;
  static constexpr int kOwnRows = 2 * kBlocksDown, kOwnColumns = 4 * kBlocksAcross;

  static CUTE_DEVICE int warp_row() { return warp_index() % kWarpsDown * kBlockSide; }
  static CUTE_DEVICE int warp_column() {
    return kWarpsAcross == 1 ? 0 : warp_index() / kWarpsDown * kBlockSide;
  }

  static CUTE_HOST_DEVICE constexpr int row_step(int r) { return r / 2 * kRowStride + r % 2 * 8; }
  static CUTE_HOST_DEVICE constexpr int column_step(int c) {
    return c / 4 * kColumnStride + c / 2 % 2 * 8 + c % 2;
  }

  static CUTE_DEVICE int row(int r) { return warp_row() + lane_index() / kQuad + row_step(r); }
  static CUTE_DEVICE int column(int c) {
    return warp_column() + lane_index() % kQuad * 2 + column_step(c);
  }

  // Calls `visit(value, r, c)` on each of the thread's values.
  template <class Visit>
  CUTE_DEVICE void for_each(Visit visit) {
    CUTE_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      CUTE_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) visit(values[r][c], r, c);
    }
  }

  CUTE_DEVICE void scale(float factor) {
    for_each([&](float& value, int, int) { value *= factor; });
  }

  template <class Element>
  CUTE_DEVICE void round_into(SharedTile<Element, kRows, kColumns>& tile) const {
    const auto cursor = tile.cursor(row(0), column(0));
    CUTE_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      CUTE_UNROLL
      for (int c = 0; c < kOwnColumns; c += 2) {
        cursor.template at<uint32_t>(row_step(r), column_step(c)) =
            Element::pack(values[r][c], values[r][c + 1]);
      }
    }
  }

  float values[kOwnRows][kOwnColumns] = {};
};

// A warp loads one operand block for each of its rows and columns of blocks, so the squarest
// share reads the least shared memory.
CUTE_HOST_DEVICE constexpr int squarest_warps_down(int rows, int columns, int warps) {
  int best = 0, least_loads = rows + columns + 1;
  for (int down = 1; down <= warps; down *= 2) {
    const int across = warps / down, loads = rows / down + columns / across;
    if (rows % (kBlockSide * down) || columns % (kBlockSide * across)) continue;
    if (loads < least_loads) best = down, least_loads = loads;
  }
  return best;
}

template <int kRows, int kColumns, int kWarps,
          int kDown = squarest_warps_down(kRows, kColumns, kWarps)>
using SquareFragment = Fragment<kRows, kColumns, kDown, kWarps / kDown>;

}  // namespace sdpa::cuda
