// One call of an attention op: its arguments checked, its results allocated, and both described to
// a kernel. Nothing here depends on the device.
#pragma once

#include "bindings/sequences.h"

namespace sdpa::bindings {

// ARGUMENTS of docs/ops.md, in the schema's order and with its defaults.
struct AttentionArguments {
  Tensor query, key, value;
  double scale = 1;
  OptionalTensor mask{};
  int64_t window_left = -1, window_right = -1;
  bool bottom_right = false;
  int64_t diagonal = 0;
  double softcap = 0;
  OptionalTensor alibi_slopes{}, sinks{};
  double dropout_p = 0;
  OptionalTensor seed{};
  int64_t batch_offset = 0, head_offset = 0, row_offset = 0, key_offset = 0;
  OptionalTensor cu_seqlens_q{}, cu_seqlens_k{};
  int64_t max_rows = 0, max_keys = 0;
  OptionalTensor key_starts{}, key_ends{}, cache_index{}, block_table{};
  int64_t num_splits = 0;
  bool wide_results = false, deterministic = false, for_backward = false;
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
  Tensor allocate_out(ForwardParams& params) const;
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
