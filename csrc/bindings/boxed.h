// The attention ops in the stable ABI's calling convention, for any device's pair of launchers.
#pragma once

#include <torch/csrc/stable/library.h>

#include <new>
#include <type_traits>

#include "bindings/call.h"

namespace sdpa::bindings {

// Takes a stack's values in order.
class StackReader {
 public:
  explicit StackReader(StableIValue* stack) : next_(stack) {}

  template <class T>
  T take() {
    T value = torch::stable::detail::to<T>(*next_++);
    if constexpr (std::is_same_v<T, OptionalTensor>) {
      if (value && !value->defined()) value.reset();
    }
    return value;
  }

 private:
  StableIValue* next_;
};

inline GradientArguments read_gradient_arguments(StackReader& stack) {
  return {stack.take<Tensor>(), stack.take<OptionalTensor>(), stack.take<Tensor>(),
          stack.take<Tensor>(), stack.take<Tensor>(),         stack.take<bool>()};
}

template <class Run>
void run_kernel(Run run) {
  try {
    run();
  } catch (const std::bad_alloc&) {
    fail("out of memory: cannot allocate the kernel's scratch space");
  }
}

template <size_t kCount>
void put_results(const std::array<Tensor, kCount>& results, StableIValue* stack) {
  for (const Tensor& result : results) *stack++ = torch::stable::detail::from(result);
}

template <class Params, size_t kCount>
void launch_and_return(void (*launch)(const Params&, int32_t), const Params& params,
                       const Call& call, const std::array<Tensor, kCount>& results,
                       StableIValue* stack) {
  run_kernel([&] { launch(params, call.device_index()); });
  put_results(results, stack);
}

template <const Kernels& kKernels, void (*kLaunch)(const ForwardParams&, int32_t device_index)>
void boxed_forward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const AttentionArguments arguments = read_arguments(reader);
  ForwardParams params;
  const Call call(kKernels, arguments, params);
  const auto results = call.allocate_outputs(params);
  launch_and_return(kLaunch, params, call, results, stack);
}

template <const Kernels& kKernels, void (*kLaunch)(const BackwardParams&, int32_t device_index)>
void boxed_backward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const GradientArguments given = read_gradient_arguments(reader);
  const AttentionArguments arguments = read_arguments(reader);
  BackwardParams params;
  const Call call(kKernels, arguments, params);
  const auto results = call.allocate_gradients(given, params);
  launch_and_return(kLaunch, params, call, results, stack);
}

}  // namespace sdpa::bindings
