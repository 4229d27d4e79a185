// A short way to the CPU's forward kernel, for eager calls that take microseconds. Converting the
// full op's thirty arguments and three results costs more than such a kernel does.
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

OptionalTensor short_forward(StackReader stack) {
  AttentionArguments arguments{stack.take<Tensor>(), stack.take<Tensor>(), stack.take<Tensor>()};
  arguments.mask = stack.take<OptionalTensor>();
  const auto scale = stack.take<std::optional<double>>();
  if (!in_op_layout(arguments, stack.take<bool>())) return std::nullopt;
  arguments.scale = scale ? *scale : 1 / std::sqrt(std::max<int64_t>(arguments.query.size(3), 1));
  arguments.window_right = stack.take<int64_t>();
  arguments.window_left = stack.take<int64_t>();
  arguments.bottom_right = stack.take<bool>();
  arguments.softcap = stack.take<double>();

  ForwardParams params;
  Tensor out = Call(kCpuKernels, arguments, params).allocate_out(params);
  const auto statistics = scratch_statistics(params);
  cpu::run_forward(params, torch_thread_pool());
  return out;
}

void boxed_short_forward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  stack[0] = torch::stable::detail::from(short_forward(StackReader(stack)));
}

}  // namespace

// Never traced, so no saved program holds this schema. It returns None for a call that needs
// broadcasting.
STABLE_TORCH_LIBRARY_FRAGMENT(sdpa, library) {
  library.def(
      "_short_forward(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, "
      "bool grouped, int window_right, int window_left, bool bottom_right, float softcap) -> "
      "Tensor?");
}

STABLE_TORCH_LIBRARY_IMPL(sdpa, CPU, library) {
  library.impl("_short_forward", &boxed_short_forward);
}

}  // namespace sdpa::bindings
