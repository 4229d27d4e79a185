// What the host does for both passes: choose a kernel, get scratch memory, launch, check errors.
#pragma once

#include "cuda/launch.h"
#include "cuda/rows.cuh"

namespace sdpa::cuda {

// Throws if `status` is an error.
void check(cudaError_t status, const char* action);

// Throws unless the kernels take such a call.
void check_supported(const ForwardParams& params);

// The `Option`s that a call turns on.
uint32_t options_of(const ForwardParams& params);

// A plan with the longest runs of heads, one split, and no tiles yet.
Plan start_plan(const ForwardParams& params);

class Launcher {
 public:
  explicit Launcher(const Device& device);

  int multiprocessors() const { return multiprocessors_; }

  // The first that keeps a multiprocessor busy, or else the last that fits.
  template <class Arguments>
  const Kernel<Arguments>& choose(const std::vector<Kernel<Arguments>>& kernels,
                                  const ForwardParams& params) const {
    const bool needs_options = options_of(params) != 0;
    const Kernel<Arguments>* chosen = nullptr;
    for (const Kernel<Arguments>& kernel : kernels) {
      if (kernel.dtype == params.query.dtype && kernel.head_dim == params.key_dim &&
          kernel.has_options == needs_options && kernel.shared_bytes <= shared_limit_) {
        chosen = &kernel;
        if (resident_blocks(kernel.shared_bytes) * kernel.threads >= kThreadsToKeepBusy) break;
      }
    }
    if (!chosen) fail_for_lack_of_kernel(params);
    return *chosen;
  }

  void* scratch(int64_t bytes, bool zeroed) const;
  TensorView float_scratch(Extent extent, bool zeroed) const;

  // `tensor` itself if 16-byte loads can read it as `dtype`, or else a copy that they can.
  TensorView loadable(const TensorView& tensor, Extent extent, Dtype dtype) const;
  void make_inputs_loadable(ForwardParams& params) const;

  template <class Arguments>
  void launch(void (*entry)(Arguments), const Arguments& arguments, int64_t blocks,
              int threads = kRowKernelThreads, int shared_bytes = 0) const {
    if (blocks == 0) return;
    if (shared_bytes > kSharedBytesWithoutOptIn) {
      check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
            "reserve shared memory");
    }
    const cudaLaunchConfig_t config = configure(blocks, threads, shared_bytes);
    check(cudaLaunchKernelEx(&config, entry, arguments), "launch a kernel");
  }

  template <class Arguments>
  void launch(const Kernel<Arguments>& kernel, const Arguments& arguments) const {
    const Plan& plan = arguments.plan;
    const int64_t blocks = arguments.params.sequences * plan.runs * plan.tiles * plan.splits;
    launch(kernel.entry, arguments, blocks, kernel.threads, kernel.shared_bytes);
  }

 private:
  static constexpr int kSharedBytesWithoutOptIn = 48 * 1024;
  static constexpr int kReservedSharedBytes = 1024;  // The driver's, for each block.
  // Two warps for each of the four schedulers, so that one has work while the other waits.
  static constexpr int kThreadsToKeepBusy = 8 * kWarpSize;

  int resident_blocks(int shared_bytes) const {
    return (shared_limit_ + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
  }

  cudaLaunchConfig_t configure(int64_t blocks, int threads, int shared_bytes) const;
  [[noreturn]] void fail_for_lack_of_kernel(const ForwardParams& params) const;

  const Device& device_;
  int multiprocessors_ = 0, shared_limit_ = 0;
};

}  // namespace sdpa::cuda
