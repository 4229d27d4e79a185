// Merges the results of decode's splits, each of which is attention over a part of the keys.
#pragma once

#include "cuda/rows.cuh"
#include "cuda/softmax.cuh"

namespace sdpa::cuda {

struct Results {
  TensorView out, row_max, row_sum;
};

struct CombineArguments {
  Extent extent;
  int splits;
  Results parts, whole;
};

// A warp takes `kQuadColumns` of one row, and its eight quads take the splits in turn. Of a part
// whose sum is zero nothing else is read, since nothing else may have been written.
static __global__ void combine_splits(const CombineArguments arguments) {
  const auto& [extent, splits, parts, whole] = arguments;
  const int64_t warp = group_index<kWarpSize>();
  const int warps_per_row = extent.columns / kQuadColumns;
  if (warp >= extent.all_rows() * warps_per_row) return;
  const RowIndex index = extent.row_at(warp / warps_per_row);
  const int column = warp % warps_per_row * kQuadColumns + first_quad_column();

  float row_max = -INFINITY;
  for (int split = lane_index(); split < splits; split += kWarpSize) {
    const RowIndex part{index.batch * splits + split, index.head, index.row};
    if (*part.in<float>(parts.row_sum) != 0)
      row_max = fmaxf(row_max, *part.in<float>(parts.row_max));
  }
  row_max = max_lanes<1, kWarpSize>(row_max);

  float row_sum = 0;
  Chunk out;
  for (int split = lane_index() / kQuad; split < splits; split += kWarpSize / kQuad) {
    const RowIndex part{index.batch * splits + split, index.head, index.row};
    const float part_sum = *part.in<float>(parts.row_sum);
    if (part_sum == 0) continue;
    const float weight = part_sum * relative_weight(*part.in<float>(parts.row_max), row_max);
    row_sum += weight;
    out.add(Chunk::load(parts.out, part, column), weight);
  }
  row_sum = sum_lanes<kQuad, kWarpSize>(row_sum);
  CUTE_UNROLL
  for (float& value : out.values) value = sum_lanes<kQuad, kWarpSize>(value) * inverse_sum(row_sum);

  if (lane_index() >= kQuad) return;
  out.store(whole.out, index, column);
  if (column != 0) return;
  *index.in<float>(whole.row_max) = row_max;
  *index.in<float>(whole.row_sum) = row_sum;
}

}  // namespace sdpa::cuda
