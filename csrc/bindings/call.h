// One call of an attention op: its arguments checked, its results allocated, and both described to
// a kernel. Nothing here depends on the device.
#pragma once

#include "arguments.h"
#include "bindings/sequences.h"

namespace sdpa::bindings {

// A device's kernels list the options that they compute. A call that gives any other is refused.
struct Kernels {
  const char* device;
  Options options;
};
extern const Kernels kCpuKernels, kCudaKernels;

// What attention_backward takes before ARGUMENTS.
struct GradientArguments {
  Tensor grad_out;
  OptionalTensor grad_lse;
  Tensor out, row_max, row_sum;
  bool needs_mask_grad;
};

// In the order of options.DIFFERENTIABLE.
struct TangentArguments {
  OptionalTensor query, key, value, mask, sinks, alibi_slopes;
};

class Call {
 public:
  // Checks the arguments and fills in all of `params` but the results.
  Call(const Kernels& kernels, const AttentionArguments& arguments, ForwardParams& params);

  // These return the op's results, and point `params` at them.
  Tensor allocate_out(ForwardParams& params) const;
  std::array<Tensor, 3> allocate_outputs(ForwardParams& params) const;
  std::array<Tensor, 5> allocate_gradients(const GradientArguments& given,
                                           BackwardParams& params) const;
  std::array<Tensor, 6> allocate_gradients_with_slopes(const GradientArguments& given,
                                                       BackwardParams& params) const;
  std::array<Tensor, 4> allocate_tangents(const Tensor& out, TangentParams& params) const;

  // Those of the inputs. It also keeps the call off the decode kernels, which take none.
  Tangents read_tangents(const TangentArguments& given, ForwardParams& params) const;

  // These check a tensor that is shaped like the output, or like the LSE.
  TensorView like_out(const char* name, const Tensor& tensor, const ForwardParams& params) const;
  TensorView per_row(const char* name, const Tensor& tensor, const ForwardParams& params) const;

  int32_t device_index() const { return query_.device_index; }

 private:
  void read_inputs(ForwardParams& params) const;
  void read_sequences(ForwardParams& params);
  void read_score_options(ForwardParams& params) const;
  void read_dropout(Dropout& dropout) const;

  TensorView like_input(const char* name, const Tensor& tensor, const Argument& input) const;
  TensorView like_mask(const char* name, const Tensor& tensor, const ForwardParams& params,
                       std::initializer_list<ScalarType> dtypes) const;
  TensorView like_slopes(const char* name, const Tensor& tensor, const ForwardParams& params) const;
  TensorView like_sinks(const char* name, const Tensor& tensor, const ForwardParams& params) const;

  const AttentionArguments& arguments_;
  Argument query_, key_, value_;
  ScalarType wide_dtype_, result_dtype_;
  TableReader tables_;
  // Whether the sequences are known to own every row, and every key.
  bool owns_all_rows_ = true, owns_all_keys_ = true;
};

}  // namespace sdpa::bindings
