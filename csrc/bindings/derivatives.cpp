// The ops for the derivatives that attention_backward does not give (see docs/ops.md).
#include "bindings/boxed.h"
#include "bindings/thread_pool.h"
#include "cpu/kernels.h"

namespace sdpa::bindings {
namespace {

TangentArguments read_tangent_arguments(StackReader& stack) {
  const auto next = [&] { return stack.take<OptionalTensor>(); };
  return {next(), next(), next(), next(), next(), next()};
}

void backward_with_slopes(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const GradientArguments given = read_gradient_arguments(reader);
  const AttentionArguments arguments = read_arguments(reader);
  BackwardParams params;
  const Call call(kCpuKernels, arguments, params);
  const auto results = call.allocate_gradients_with_slopes(given, params);
  run_kernel([&] { cpu::run_backward(params, torch_thread_pool()); });
  put_results(results, stack);
}

void tangent(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const Tensor out = reader.take<Tensor>();
  const TangentArguments tangents = read_tangent_arguments(reader);
  const AttentionArguments arguments = read_arguments(reader);
  TangentParams params;
  const Call call(kCpuKernels, arguments, params);
  params.tangents = call.read_tangents(tangents, params);
  const auto results = call.allocate_tangents(out, params);
  run_kernel([&] { cpu::run_tangent(params, torch_thread_pool()); });
  put_results(results, stack);
}

void backward_tangent(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const GradientArguments given = read_gradient_arguments(reader);
  const auto grad_out = reader.take<OptionalTensor>(), grad_lse = reader.take<OptionalTensor>();
  const auto out = reader.take<Tensor>(), lse = reader.take<Tensor>();
  const TangentArguments tangents = read_tangent_arguments(reader);
  const AttentionArguments arguments = read_arguments(reader);
  BackwardTangentParams params;
  const Call call(kCpuKernels, arguments, params);
  params.tangents = call.read_tangents(tangents, params);
  params.tangents.out = call.like_out("tangent_out", out, params);
  params.tangents.lse = call.per_row("tangent_lse", lse, params);
  if (grad_out) params.tangent_grad_out = call.like_out("tangent_grad_out", *grad_out, params);
  if (grad_lse) params.tangent_grad_lse = call.per_row("tangent_grad_lse", *grad_lse, params);
  const auto results = call.allocate_gradients_with_slopes(given, params);
  run_kernel([&] { cpu::run_backward_tangent(params, torch_thread_pool()); });
  put_results(results, stack);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sdpa, library) {
  library.def("attention_backward_with_slopes" SDPA_BACKWARD_WITH_SLOPES_SCHEMA);
  library.def("attention_tangent" SDPA_TANGENT_SCHEMA);
  library.def("attention_backward_tangent" SDPA_BACKWARD_TANGENT_SCHEMA);
}

STABLE_TORCH_LIBRARY_IMPL(sdpa, CPU, library) {
  library.impl("attention_backward_with_slopes", &backward_with_slopes);
  library.impl("attention_tangent", &tangent);
  library.impl("attention_backward_tangent", &backward_tangent);
}

}  // namespace sdpa::bindings
