// One call of an attention op: its arguments checked, its results allocated, and both described to
// a kernel. Nothing here depends on the device.
#pragma once

#include "bindings/sequences.h"

namespace sdpa::bindings {

// ARGUMENTS of docs/ops.md, in the schema's order.
struct AttentionArguments {
  Tensor query, key, value;
  double scale;
  OptionalTensor mask;
  int64_t window_left, window_right;
  bool bottom_right;
  int64_t diagonal;
  double softcap;
  OptionalTensor alibi_slopes, sinks;
  double dropout_p;
  OptionalTensor seed;
  int64_t batch_offset, head_offset, row_offset, key_offset;
  OptionalTensor cu_seqlens_q, cu_seqlens_k;
  int64_t max_rows, max_keys;
  OptionalTensor key_starts, key_ends, cache_index, block_table;
  int64_t num_splits;
  bool wide_results, deterministic, for_backward;
};

// What attention_backward takes before those.
struct GradientArguments {
  Tensor grad_out;
  OptionalTensor grad_lse;
  Tensor out, row_max, row_sum;
  bool needs_mask_grad;
};

class Call {
 public:
  // Checks the arguments and fills in all of `params` but the results.
  Call(const AttentionArguments& arguments, ForwardParams& params);

  // These return the op's results, and point `params` at them.
  std::array<Tensor, 3> allocate_outputs(ForwardParams& params) const;
  std::array<Tensor, 5> allocate_gradients(const GradientArguments& given,
                                           BackwardParams& params) const;

  int32_t device_index() const { return query_.device_index; }

 private:
  void read_inputs(ForwardParams& params) const;
  void read_sequences(ForwardParams& params);
  void read_score_options(ForwardParams& params) const;
  void read_dropout(Dropout& dropout) const;

  const AttentionArguments& arguments_;
  Argument query_, key_, value_;
  ScalarType wide_dtype_, result_dtype_;
  TableReader tables_;
  // Whether the sequences are known to own every row, and every key.
  bool owns_all_rows_ = true, owns_all_keys_ = true;
};

}  // namespace sdpa::bindings
