// The attention ops in the stable ABI's calling convention, for any device's pair of launchers.
#pragma once

#include <torch/csrc/stable/library.h>

#include <new>

#include "bindings/call.h"

namespace sdpa::bindings {

// Takes a stack's values in order. Braced lists are evaluated left to right.
class StackReader {
 public:
  explicit StackReader(StableIValue* stack) : next_(stack) {}

  GradientArguments gradient_arguments() {
    return {tensor(), optional(), tensor(), tensor(), tensor(), flag()};
  }

  AttentionArguments attention_arguments() {
    return {tensor(),   tensor(),   tensor(),   number(),   optional(),  // query to mask
            integer(),  integer(),  flag(),     integer(),               // window
            number(),   optional(), optional(),                          // softcap to sinks
            number(),   optional(), integer(),  integer(),  integer(),  integer(),  // dropout
            optional(), optional(), integer(),  integer(),                          // cu_seqlens
            optional(), optional(), optional(), optional(),                         // caches
            integer(),  flag(),     flag(),     flag()};
  }

 private:
  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }
  Tensor tensor() { return take<Tensor>(); }
  OptionalTensor optional() {
    OptionalTensor tensor = take<OptionalTensor>();
    return tensor && tensor->defined() ? tensor : std::nullopt;
  }
  double number() { return take<double>(); }
  int64_t integer() { return take<int64_t>(); }
  bool flag() { return take<bool>(); }

  StableIValue* next_;
};

template <class Params, size_t kCount>
void launch_and_return(void (*launch)(const Params&, int32_t), const Params& params,
                       const Call& call, const std::array<Tensor, kCount>& results,
                       StableIValue* stack) {
  try {
    launch(params, call.device_index());
  } catch (const std::bad_alloc&) {
    fail("out of memory: cannot allocate the kernel's scratch space");
  }
  for (const Tensor& result : results) *stack++ = torch::stable::detail::from(result);
}

template <void (*kLaunch)(const ForwardParams&, int32_t device_index)>
void boxed_forward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const AttentionArguments arguments = StackReader(stack).attention_arguments();
  ForwardParams params;
  const Call call(arguments, params);
  const auto results = call.allocate_outputs(params);
  launch_and_return(kLaunch, params, call, results, stack);
}

template <void (*kLaunch)(const BackwardParams&, int32_t device_index)>
void boxed_backward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const GradientArguments given = reader.gradient_arguments();
  const AttentionArguments arguments = reader.attention_arguments();
  BackwardParams params;
  const Call call(arguments, params);
  const auto results = call.allocate_gradients(given, params);
  launch_and_return(kLaunch, params, call, results, stack);
}

}  // namespace sdpa::bindings
