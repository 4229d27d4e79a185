// A seeded random attention problem, with every tensor that forward and backward take or give.
#pragma once

#include <string>

#include "common/sequence.h"
#include "tensor.h"

namespace sdpa::test {

// Where a sequence lies, spelled out, so that the reference need not trust sdpa::Sequence.
struct Placement {
  int64_t query_batch, first_row, rows;
  std::vector<Slot> keys;
};

struct Results {
  Tensor out, row_max, row_sum;
  Tensor grad_query, grad_key, grad_value, grad_mask, grad_sinks;
};

// Causal training in bfloat16 on values with a mean, so that dP - delta cancels.
struct Cancelling {
  double value_mean;
  int64_t window_left;
  double dropout_p;
};

struct Problem {
  // The problem has about this many multiply-adds at most, and one of these dtypes.
  Problem(uint64_t seed, double most_work, const std::vector<Dtype>& dtypes);
  explicit Problem(const Cancelling& cancelling);
  Problem(const Problem&) = delete;  // `params` points into it.

  BackwardParams params_writing_to(const Results& results) const;
  std::string describe() const;

  BackwardParams params;  // All but the results.
  int64_t threads;
  bool differentiated;
  std::vector<Placement> sequences;
  Tensor query, key, value, mask, alibi_slopes, sinks, grad_out, grad_lse;
  Results blank_results;

  std::vector<int32_t> cu_seqlens_q, cu_seqlens_k, key_starts, key_ends, cache_index, block_table;
  int64_t dropout_seed;
};

}  // namespace sdpa::test
