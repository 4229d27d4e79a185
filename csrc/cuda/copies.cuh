// Moves tiles to and from global memory, 16 bytes to a thread.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "cuda/fragment.cuh"

namespace sdpa::cuda {

// Starts a copy that `cute::cp_async_wait` completes. Unless `exists`, it reads nothing and
// writes zeros.
CUTE_DEVICE void copy_async(void* shared, const void* global, bool exists) {
  using Bytes = cute::uint128_t;
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Bytes>::copy(*static_cast<const Bytes*>(global),
                                                     *static_cast<Bytes*>(shared), exists);
}

// Neighbouring threads take one row of a panel, and the block takes as many rows as it can at once.
template <int kThreads, class Tile>
struct ChunkOwner {
  static constexpr int kThreadsPerRow = Tile::kPanel / kChunk;
  static constexpr int kRowsAtOnce = kThreads / kThreadsPerRow;
  static_assert(Tile::kRows % kRowsAtOnce == 0);

  const int row = threadIdx.x / kThreadsPerRow, column = threadIdx.x % kThreadsPerRow * kChunk;
};

// Starts loading a tile. `address_of(row)` is asked for each of the thread's rows in turn. Rows
// from `rows` on become zeros: what lies past a sequence's end may be NaN, and 0 * NaN is too.
template <int kThreads, class Tile, class AddressOf>
CUTE_DEVICE void gather_async(Tile& tile, int rows, AddressOf address_of) {
  using Owner = ChunkOwner<kThreads, Tile>;
  const Owner owner;
  const auto cursor = tile.cursor(owner.row, owner.column);
  CUTE_UNROLL
  for (int step = 0; step < Tile::kRows; step += Owner::kRowsAtOnce) {
    const uint16_t* source = address_of(owner.row + step) + owner.column;
    CUTE_UNROLL
    for (int panel = 0; panel < Tile::kColumns; panel += Tile::kPanel) {
      copy_async(&cursor.template at<char>(step, panel), source + panel, step < rows - owner.row);
    }
  }
}

// The same from `first_row` of `rows` evenly spaced ones. One moving pointer keeps the compiler
// from holding an offset for each row in registers.
template <int kThreads, class Tile>
CUTE_DEVICE void load_async(Tile& tile, int rows, const uint16_t* row_zero, int first_row,
                            int row_stride) {
  using Owner = ChunkOwner<kThreads, Tile>;
  const unsigned row = first_row + Owner().row, row_bytes = row_stride * sizeof(uint16_t);
  const char* next = reinterpret_cast<const char*>(row_zero) + uint64_t{row} * row_bytes;
  gather_async<kThreads>(tile, rows - first_row, [&](int) {
    const char* address = next;
    next += Owner::kRowsAtOnce * row_bytes;
    return reinterpret_cast<const uint16_t*>(address);
  });
}

// Writes the first `rows` rows of `sums`, row i to `row_index(i)` of `target`. 16-bit results pass
// through `staging`, which no thread may still be reading, to leave in whole cache lines.
template <class Sums, class Tile, class IndexOf>
CUTE_DEVICE void store_rows(const Sums& sums, Tile& staging, int rows, const TensorView& target,
                            IndexOf row_index) {
  if (target.dtype == Dtype::kFloat32) {
    CUTE_UNROLL
    for (int r = 0; r < Sums::kOwnRows; ++r) {
      if (Sums::row(r) >= rows) continue;
      float* start = row_index(Sums::row(r)).template in<float>(target) + Sums::column(0);
      CUTE_UNROLL
      for (int c = 0; c < Sums::kOwnColumns; c += 2) {
        *reinterpret_cast<float2*>(start + Sums::column_step(c)) = {sums.values[r][c],
                                                                    sums.values[r][c + 1]};
      }
    }
    return;
  }

  if (target.dtype != Tile::Element::kDtype) __trap();
  sums.round_into(staging);
  __syncthreads();
  using Owner = ChunkOwner<Sums::kThreads, Tile>;
  const Owner owner;
  const auto cursor = staging.cursor(owner.row, owner.column);
  CUTE_UNROLL
  for (int step = 0; step < Tile::kRows; step += Owner::kRowsAtOnce) {
    if (owner.row + step >= rows) continue;
    uint16_t* start = row_index(owner.row + step).template in<uint16_t>(target) + owner.column;
    CUTE_UNROLL
    for (int panel = 0; panel < Tile::kColumns; panel += Tile::kPanel) {
      *reinterpret_cast<uint4*>(start + panel) = cursor.template at<uint4>(step, panel);
    }
  }
}

}  // namespace sdpa::cuda
