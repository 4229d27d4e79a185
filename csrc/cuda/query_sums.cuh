// Adding to and reading the float32 sums of dQ, whose layout `QuerySums` describes.
#pragma once

#include "common/sequence.h"
#include "cuda/elements.cuh"

namespace sdpa::cuda {

// One copy of the sums, for one head of one sequence.
class HeadSums {
 public:
  CUTE_DEVICE HeadSums(const BackwardArguments& arguments, const Sequence& sequence, int head,
                       int copy, int head_dim)
      : head_dim_(head_dim) {
    const BackwardParams& params = arguments.params;
    const QuerySums& sums = arguments.query_sums;
    int64_t strip = (sequence.query_batch * params.heads + head) * sums.strips;
    if (params.tables.cu_seqlens_q) strip += sequence.first_row / kBlockSide + sequence.index;
    data_ = sums.data + copy * sums.copy_stride + strip * kBlockSide * head_dim;
  }

  // Adds a tile that starts at `first_row` of a sequence of `rows`.
  template <class Tile>
  CUTE_DEVICE void add(const Tile& tile, int first_row, int rows) const {
    const int warp_row = first_row + Tile::warp_row();
    // Through a shuffle, or nvcc ORs the lane into each step and works out every address afresh.
    const int lane = __shfl_xor_sync(0xffffffff, lane_index(), 0);
    float* own = block(warp_row, Tile::warp_column()) + lane;
    CUTE_UNROLL
    for (int r = 0; r < Tile::kOwnRows; ++r) {
      const int strip_step = r / 2 * Tile::kRowStride;
      if (warp_row + strip_step >= rows) break;
      CUTE_UNROLL
      for (int c = 0; c < Tile::kOwnColumns; ++c) {
        const int block_step = strip_step * head_dim_ + Tile::column_step(c / 2 * 2) * kBlockSide;
        atomicAdd(own + block_step + (r % 2 * 2 + c % 2) * kWarpSize, tile.values[r][c]);
      }
    }
  }

  CUTE_DEVICE Chunk read(int row, int column) const {
    const int line = row % kBlockSide;
    const float* quad = block(row - line, column) + line / 8 * 2 * kWarpSize + line % 8 * kQuad;
    const float4 even = *reinterpret_cast<const float4*>(quad);
    const float4 odd = *reinterpret_cast<const float4*>(quad + kWarpSize);
    return {{even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w}};
  }

 private:
  // The 16 x 8 block with this corner.
  CUTE_DEVICE float* block(int64_t row, int column) const {
    return data_ + row * head_dim_ + column * kBlockSide;
  }

  float* data_;
  int head_dim_;
};

}  // namespace sdpa::cuda
