// The way in to the CUDA kernels. Neither call synchronises; both throw std::runtime_error.
#pragma once

#include <functional>

#include "common/params.h"

namespace sdpa::cuda {

struct Device {
  int index;
  void* stream;
  // Gives this many bytes, which stay valid for all the work that the call puts on the stream.
  std::function<void*(int64_t)> allocate;
};

void run_forward(const ForwardParams& params, const Device& device);
void run_backward(const BackwardParams& params, const Device& device);

}  // namespace sdpa::cuda
