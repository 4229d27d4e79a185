// All that is the same for every thread of a block. It is kept in shared memory, since the
// accumulators leave no registers for it.
#pragma once

#include "cuda/bounds.cuh"
#include "cuda/elements.cuh"
#include "cuda/mask.cuh"

namespace sdpa::cuda {

// This block's share of a plan. The grid has one dimension, since the others end at 65,535.
struct Work {
  int sequence, run, tile, split, first_head;

  CUTE_DEVICE explicit Work(const Plan& plan) {
    unsigned rest = blockIdx.x;
    split = rest % plan.splits;
    rest /= plan.splits;
    tile = rest % plan.tiles;
    rest /= plan.tiles;
    run = rest % plan.runs;
    sequence = rest / plan.runs;
    first_head = run * plan.heads_per_run;
  }
};

struct Assignment {
  Work work;
  CheckedSequence sequence;
  Mask mask;
  // In the run's heads, the sequence's first key and value; if it is paged, those of page 0.
  const uint16_t *keys, *values;

  CUTE_DEVICE Assignment(const ForwardParams& params, const Plan& plan)
      : work(plan), sequence(params, work.sequence), mask(sequence) {
    const Slot first = sequence.pages ? Slot{0, 0} : sequence.slot(0);
    keys = params.key.at<uint16_t>(first.batch, work.first_head / plan.key_group, first.row);
    values = params.value.at<uint16_t>(first.batch, work.first_head / plan.value_group, first.row);
  }

  // The whole block must call this.
  CUTE_DEVICE void fill(const ForwardParams& params, const Plan& plan) {
    if (threadIdx.x == 0) *this = Assignment(params, plan);
    __syncthreads();
  }
};

}  // namespace sdpa::cuda
