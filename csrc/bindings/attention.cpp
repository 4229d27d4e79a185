// The attention ops' schemas (see docs/ops.md) and their CPU kernels.
#include "bindings/boxed.h"
#include "bindings/thread_pool.h"
#include "cpu/kernels.h"

namespace sdpa::bindings {
namespace {

void forward_on_cpu(const ForwardParams& params, int32_t /*device_index*/) {
  cpu::run_forward(params, torch_thread_pool());
}

void backward_on_cpu(const BackwardParams& params, int32_t /*device_index*/) {
  cpu::run_backward(params, torch_thread_pool());
}

}  // namespace

STABLE_TORCH_LIBRARY(sdpa, library) {
  library.def("attention_forward" SDPA_FORWARD_SCHEMA);
  library.def("attention_backward" SDPA_BACKWARD_SCHEMA);
}

STABLE_TORCH_LIBRARY_IMPL(sdpa, CPU, library) {
  library.impl("attention_forward", &boxed_forward<kCpuKernels, forward_on_cpu>);
  library.impl("attention_backward", &boxed_backward<kCpuKernels, backward_on_cpu>);
}

}  // namespace sdpa::bindings
