// The attention ops' CUDA kernels. They are a library of their own, which sdpa._backends.cuda
// loads.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "bindings/boxed.h"
#include "bindings/cuda/scratch.h"

namespace sdpa::bindings {
namespace {

// Looked up on first use, so that the library builds and loads beside a CPU-only torch.
void* current_stream(int32_t device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter get = [] {
    void* torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol =
        dlsym(torch_cuda ? torch_cuda : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
    return reinterpret_cast<Getter>(symbol);
  }();
  SDPA_CHECK(get, "the CUDA kernels need a CUDA build of torch");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device_index, &stream));
  return stream;
}

template <class Params, void (*kRun)(const Params&, const cuda::Device&)>
void on_gpu(const Params& params, int32_t device_index) {
  const torch::stable::accelerator::DeviceGuard guard(device_index);
  run_with_scratch(kRun, params, aoti_torch_device_type_cuda(), device_index,
                   current_stream(device_index));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sdpa, CUDA, library) {
  library.impl("attention_forward",
               &boxed_forward<kCudaKernels, on_gpu<ForwardParams, cuda::run_forward>>);
  library.impl("attention_backward",
               &boxed_backward<kCudaKernels, on_gpu<BackwardParams, cuda::run_backward>>);
}

}  // namespace sdpa::bindings
