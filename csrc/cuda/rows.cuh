// The shape of the small kernels around the main ones: a few lanes for each row of a tensor.
#pragma once

#include "common/range.h"
#include "cuda/elements.cuh"

namespace sdpa::cuda {

constexpr int kRowKernelThreads = 256;
constexpr int kQuadColumns = kQuad * kChunk;  // Every head dim is a multiple.

struct Extent {
  int64_t batches, heads, rows, columns;

  CUTE_HOST_DEVICE int64_t all_rows() const { return batches * heads * rows; }

  // The row that is this far into a contiguous tensor.
  CUTE_DEVICE RowIndex row_at(int64_t flat) const {
    const int64_t head = flat / rows;
    return {head / heads, head % heads, flat % rows};
  }

  // A contiguous tensor of this extent.
  TensorView view(void* data, Dtype dtype) const {
    return {data, dtype, heads * rows * columns, rows * columns, columns, 1};
  }
};

CUTE_HOST_DEVICE Extent query_extent(const ForwardParams& params) {
  return {params.tables.cu_seqlens_q ? 1 : params.sequences, params.heads, params.rows,
          params.key_dim};
}

inline Extent key_extent(const ForwardParams& params, int64_t heads) {
  return {params.key_batches, heads, params.keys, params.key_dim};
}

// Numbers the grid's groups of this many neighbouring lanes.
template <int kLanes>
CUTE_DEVICE int64_t group_index() {
  return (int64_t{blockIdx.x} * kRowKernelThreads + threadIdx.x) / kLanes;
}

template <int kLanes>
int64_t blocks_for_groups(int64_t groups) {
  return ceil_div(groups, kRowKernelThreads / kLanes);
}

// A quad crosses its row `kQuadColumns` at a time, and this lane starts here.
CUTE_DEVICE int first_quad_column() { return threadIdx.x % kQuad * kChunk; }

}  // namespace sdpa::cuda
