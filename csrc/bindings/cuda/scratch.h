// Lends the CUDA launchers memory from torch's allocator.
#pragma once

#include <vector>

#include "bindings/tensors.h"
#include "cuda/launch.h"

namespace sdpa::bindings {

// The scratch is freed on return, before the kernels have run. That is safe because torch's
// allocator gives a freed block only to later work on the same stream.
template <class Params>
void run_with_scratch(void (*run)(const Params&, const cuda::Device&), const Params& params,
                      int32_t device_type, int32_t device_index, void* stream) {
  std::vector<Tensor> scratch;
  const auto allocate = [&](int64_t bytes) {
    const int64_t stride = 1;
    AtenTensorHandle handle = nullptr;
    SDPA_CHECK(aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), device_type,
                                        device_index, &handle) == AOTI_TORCH_SUCCESS,
               out_of_memory(device_type), bytes, " bytes of scratch space");
    return scratch.emplace_back(handle).mutable_data_ptr();
  };
  run(params, {device_index, stream, allocate});
}

}  // namespace sdpa::bindings
