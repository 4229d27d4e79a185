// The emulated kernels as torch operators on CPU tensors, and the controls that Python sets.
#include <cstring>

#include "bindings/boxed.h"
#include "bindings/cuda/scratch.h"
#include "emulator.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT emulator::Settings* emulator_settings() { return &emulator::settings; }
EXPORT emulator::Counts* emulator_counts() { return &emulator::counts; }

// Runs once the host has checked a call. Changing a table then shows what a GPU would be given.
static void (*after_checks)() = nullptr;
EXPORT void emulator_after_checks(void (*hook)()) { after_checks = hook; }

namespace sdpa::bindings {
namespace {

template <class Params, void (*kRun)(const Params&, const cuda::Device&)>
void on_emulator(const Params& params, int32_t device_index) {
  if (after_checks) after_checks();
  const auto run_on_poisoned_scratch = [](const Params& params, const cuda::Device& device) {
    const auto allocate = [&](int64_t bytes) {
      return std::memset(device.allocate(bytes), 0xff, bytes);
    };
    kRun(params, {device.index, device.stream, allocate});
  };
  run_with_scratch<Params>(run_on_poisoned_scratch, params, aoti_torch_device_type_cpu(),
                           device_index, nullptr);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sdpa_emulated, CPU, library) {
  library.impl("attention_forward",
               &boxed_forward<kCudaKernels, on_emulator<ForwardParams, cuda::run_forward>>);
  library.impl("attention_backward",
               &boxed_backward<kCudaKernels, on_emulator<BackwardParams, cuda::run_backward>>);
}

}  // namespace sdpa::bindings
