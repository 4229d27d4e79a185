// A short way to the CPU's kernels, for eager calls that take microseconds. Converting the full
// ops' thirty arguments costs more than such a kernel does.
#include <torch/csrc/stable/library.h>

#include <cmath>
#include <memory>

#include "bindings/boxed.h"
#include "bindings/thread_pool.h"
#include "cpu/kernels.h"

namespace sdpa::bindings {
namespace {

// Whether the tensors need no broadcasting or reshaping. Call checks everything else.
bool in_op_layout(const AttentionArguments& given, bool grouped) {
  if (given.mask && given.mask->dim() != 4) return false;
  const auto query = given.query.sizes(), key = given.key.sizes(), value = given.value.sizes();
  if (query.size() != 4 || key.size() != 4 || value.size() != 4) return false;
  if (key[0] != query[0] || value[0] != query[0]) return false;
  return grouped ? key[1] <= query[1] && value[1] <= query[1]
                 : key[1] == query[1] && value[1] == query[1];
}

// The kernel writes row_max and row_sum, which nobody reads here.
std::unique_ptr<double[]> scratch_statistics(ForwardParams& params) {
  const int64_t per_sequence = params.heads * params.rows, count = params.sequences * per_sequence;
  std::unique_ptr<double[]> scratch(new double[2 * count]);
  const Dtype dtype = params.query.dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
  params.row_max = {scratch.get(), dtype, per_sequence, params.rows, 1, 0};
  params.row_sum = {scratch.get() + count, dtype, per_sequence, params.rows, 1, 0};
  return scratch;
}

// Nothing, for a call that needs broadcasting.
std::optional<AttentionArguments> read_short_arguments(StackReader& stack) {
  AttentionArguments arguments{stack.take<Tensor>(), stack.take<Tensor>(), stack.take<Tensor>()};
  arguments.mask = stack.take<OptionalTensor>();
  const auto scale = stack.take<std::optional<double>>();
  if (!in_op_layout(arguments, stack.take<bool>())) return std::nullopt;
  arguments.scale = scale ? *scale : 1 / std::sqrt(std::max<int64_t>(arguments.query.size(3), 1));
  arguments.window_right = stack.take<int64_t>();
  arguments.window_left = stack.take<int64_t>();
  arguments.bottom_right = stack.take<bool>();
  arguments.softcap = stack.take<double>();
  return arguments;
}

void short_forward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  OptionalTensor out;
  if (const auto arguments = read_short_arguments(reader)) {
    ForwardParams params;
    out = Call(kCpuKernels, *arguments, params).allocate_out(params);
    run_kernel([&] {
      const auto statistics = scratch_statistics(params);
      cpu::run_forward(params, torch_thread_pool());
    });
  }
  stack[0] = torch::stable::detail::from(out);
}

void short_forward_for_backward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  std::array<OptionalTensor, 3> results;
  if (auto arguments = read_short_arguments(reader)) {
    arguments->for_backward = arguments->wide_results = true;
    ForwardParams params;
    const auto outputs = Call(kCpuKernels, *arguments, params).allocate_outputs(params);
    run_kernel([&] { cpu::run_forward(params, torch_thread_pool()); });
    std::copy(outputs.begin(), outputs.end(), results.begin());
  }
  for (const OptionalTensor& result : results) *stack++ = torch::stable::detail::from(result);
}

void short_backward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const GradientArguments given{reader.take<Tensor>(), std::nullopt,          reader.take<Tensor>(),
                                reader.take<Tensor>(), reader.take<Tensor>(), false};
  auto arguments = read_short_arguments(reader);
  SDPA_CHECK(arguments, "_short_backward takes no tensors that need broadcasting");
  arguments->for_backward = true;
  BackwardParams params;
  const auto gradients = Call(kCpuKernels, *arguments, params).allocate_gradients(given, params);
  run_kernel([&] { cpu::run_backward(params, torch_thread_pool()); });
  for (int i = 0; i < 3; ++i) stack[i] = torch::stable::detail::from(gradients[i]);
}

}  // namespace

#define SDPA_SHORT_ARGUMENTS                                                           \
  "Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool grouped, " \
  "int window_right, int window_left, bool bottom_right, float softcap"

// Never traced, so no saved program holds these schemas. The forward ones return None for a call
// that needs broadcasting.
STABLE_TORCH_LIBRARY_FRAGMENT(sdpa, library) {
  library.def("_short_forward(" SDPA_SHORT_ARGUMENTS ") -> Tensor?");
  library.def("_short_forward_for_backward(" SDPA_SHORT_ARGUMENTS
              ") -> (Tensor?, Tensor?, Tensor?)");
  library.def(
      "_short_backward(Tensor grad_out, Tensor out, Tensor row_max, Tensor "
      "row_sum, " SDPA_SHORT_ARGUMENTS ") -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(sdpa, CPU, library) {
  library.impl("_short_forward", &short_forward);
  library.impl("_short_forward_for_backward", &short_forward_for_backward);
  library.impl("_short_backward", &short_backward);
}

}  // namespace sdpa::bindings
