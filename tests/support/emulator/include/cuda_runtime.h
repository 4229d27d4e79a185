// Stands in for what nvcc provides: the language's extensions, and the calls that launch kernels.
// Types and error codes are the toolkit's own.
#pragma once

#define __global__
#define __shared__
#define __launch_bounds__(...)

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "emulator.h"

static const emulator::Index &threadIdx = emulator::thread_index, &blockIdx = emulator::block_index,
                             &blockDim = emulator::block_size;

inline void __trap() { emulator::fault("a kernel trapped"); }
inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline float __fmul_rn(float a, float b) { return a * b; }  // We compile without contraction.
inline float __fdividef(float a, float b) { return a / b; }
inline float atomicAdd(float* sum, float term) {
  float before, after;
  __atomic_load(sum, &before, __ATOMIC_RELAXED);
  after = before + term;  // No other fiber runs in between.
  __atomic_store(sum, &after, __ATOMIC_RELAXED);
  return before;
}

inline void __syncthreads(emulator::Place place = emulator::Place::here()) {
  emulator::barrier(place, false);
}

inline int __syncthreads_or(int vote, emulator::Place place = emulator::Place::here()) {
  return emulator::barrier(place, vote);
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_mask) {
  static_assert(sizeof(T) == sizeof(uint32_t));
  if (lanes != 0xffffffff) emulator::fault("only whole warps can shuffle here");
  emulator::Shuffle operands{0, lane_mask, 0};
  std::memcpy(&operands.value, &value, sizeof(T));
  emulator::across_warp(emulator::shuffle_xor, &operands);
  std::memcpy(&value, &operands.result, sizeof(T));
  return value;
}

namespace emulator {

// A kernel may use 48 KiB of shared memory unless it has asked for more.
template <class Kernel>
size_t& shared_allowance(Kernel* kernel) {
  static std::map<Kernel*, size_t> by_kernel;
  return by_kernel.try_emplace(kernel, 48 * 1024).first->second;
}

}  // namespace emulator

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize ||
      value > emulator::settings.shared_bytes) {
    return cudaErrorInvalidValue;
  }
  emulator::shared_allowance(kernel) = value;
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "the limit on a kernel's parameters");
  const dim3 grid = config->gridDim, block = config->blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y * grid.z * block.y * block.z != 1)
    return cudaErrorInvalidConfiguration;
  if (config->dynamicSmemBytes > emulator::shared_allowance(kernel)) return cudaErrorInvalidValue;
  emulator::run_grid(grid.x, block.x, config->dynamicSmemBytes, [&] { kernel(arguments); });
  return cudaSuccess;
}
