// The small kernels before and after backward's main one.
#pragma once

#include "cuda/bounds.cuh"
#include "cuda/query_sums.cuh"
#include "cuda/rows.cuh"
#include "cuda/softmax.cuh"

namespace sdpa::cuda {

static __global__ void prepare_row_terms(const BackwardArguments arguments) {
  const BackwardParams& params = arguments.params;
  const Extent extent = query_extent(params);
  const int64_t flat = group_index<kQuad>();
  const RowIndex index = extent.row_at(smaller(flat, extent.all_rows() - 1));

  float delta = 0;
  for (int column = first_quad_column(); column < extent.columns; column += kQuadColumns) {
    const Chunk out = Chunk::load(params.out, index, column);
    const Chunk grad_out = Chunk::load(params.grad_out, index, column);
    CUTE_UNROLL
    for (int i = 0; i < kChunk; ++i) delta += out.values[i] * grad_out.values[i];
  }
  delta = sum_lanes(delta);
  if (flat >= extent.all_rows() || first_quad_column() != 0) return;

  const float row_max = *index.in<float>(params.row_max),
              row_sum = *index.in<float>(params.row_sum);
  if (params.grad_lse) delta -= *index.in<float>(params.grad_lse);
  // A sink is a key whose value is zero, so its dS is -P * delta.
  const float sink = params.sinks ? *params.sinks.at<float>(0, index.head) : -INFINITY;
  const float grad_sink = -relative_weight(sink, row_max) * inverse_sum(row_sum) * delta;
  arguments.row_terms[flat] = row_sum == 0 ? RowTerms{0, INFINITY, 0, 0}
                                           : RowTerms{row_max, log2f(row_sum), delta, grad_sink};
}

// One block for each head, with a float of shared memory for each warp.
static __global__ void sum_sink_gradients(const BackwardArguments arguments) {
  const Extent extent = query_extent(arguments.params);
  float sum = 0;
  for (int64_t i = threadIdx.x; i < extent.batches * extent.rows; i += kRowKernelThreads) {
    const int64_t head = i / extent.rows * extent.heads + blockIdx.x;
    sum += arguments.row_terms[head * extent.rows + i % extent.rows].grad_sink;
  }
  sum = sum_lanes<1, kWarpSize>(sum);
  float* by_warp = reinterpret_cast<float*>(shared_memory);
  if (lane_index() == 0) by_warp[warp_index()] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kRowKernelThreads / kWarpSize; ++warp) sum += by_warp[warp];
  *arguments.params.grad_sinks.at<float>(0, blockIdx.x) = sum;
}

// Adds up the copies of dQ's sums, then scales and rounds.
static __global__ void finish_query_gradients(const BackwardArguments arguments) {
  const BackwardParams& params = arguments.params;
  const Extent extent{params.sequences, params.heads, params.max_rows, params.key_dim};
  const int64_t flat = group_index<kQuad>();
  if (flat >= extent.all_rows()) return;
  const RowIndex place = extent.row_at(flat);
  const CheckedSequence sequence(params, place.batch);

  // Only an unsound sequence can have more than max_rows.
  for (int64_t row = place.row; row < sequence.rows; row += extent.rows) {
    for (int column = first_quad_column(); column < extent.columns; column += kQuadColumns) {
      Chunk sum = sequence.is_sound ? Chunk{} : Chunk::not_a_number();
      for (int copy = 0; sequence.is_sound && copy < arguments.query_sums.copies; ++copy) {
        const HeadSums sums(arguments, sequence, place.head, copy, extent.columns);
        sum.add(sums.read(row, column), arguments.plan.scale);
      }
      sum.store(params.grad_query, {sequence.query_batch, place.head, sequence.first_row + row},
                column);
    }
  }
}

struct SumRunsArguments {
  Extent extent;  // Of `total`.
  int runs_per_head;
  TensorView by_run, total;
};

// Completes dK or dV where several runs of query heads share one of its heads.
static __global__ void sum_runs(const SumRunsArguments arguments) {
  const auto& [extent, runs_per_head, by_run, total] = arguments;
  const int64_t flat = group_index<kQuad>();
  if (flat >= extent.all_rows()) return;
  const RowIndex index = extent.row_at(flat);
  for (int column = first_quad_column(); column < extent.columns; column += kQuadColumns) {
    Chunk sum;
    for (int run = 0; run < runs_per_head; ++run) {
      sum.add(
          Chunk::load(by_run, {index.batch, index.head * runs_per_head + run, index.row}, column));
    }
    sum.store(total, index, column);
  }
}

}  // namespace sdpa::cuda
