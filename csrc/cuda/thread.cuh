// Where a thread is in its warp and block, and sums across lanes.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cute/config.hpp>

#include "cuda/kernels.h"

// Older devices get kernels that only trap, so one build can list them beside newer ones.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define SDPA_FROM_SM80(statement) __trap()
#else
#define SDPA_FROM_SM80(statement) statement
#endif

namespace sdpa::cuda {

constexpr int kQuad = 4;  // The neighbouring lanes that hold one row of an MMA fragment.
constexpr float kLog2E = 1.4426950408889634f;

extern __shared__ __align__(128) char shared_memory[];

CUTE_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
CUTE_DEVICE int warp_index() { return threadIdx.x / kWarpSize; }

// Combines the lanes whose indices differ only in the bits from kFirstBit to below kEndBit.
template <int kFirstBit, int kEndBit, class T, class Combine>
CUTE_DEVICE T across_lanes(T value, Combine combine) {
  CUTE_UNROLL
  for (int bit = kFirstBit; bit < kEndBit; bit *= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, bit));
  }
  return value;
}

template <int kFirstBit = 1, int kEndBit = kQuad, class T>
CUTE_DEVICE T sum_lanes(T value) {
  return across_lanes<kFirstBit, kEndBit>(value, [](T a, T b) { return a + b; });
}

template <int kFirstBit = 1, int kEndBit = kQuad>
CUTE_DEVICE float max_lanes(float value) {
  return across_lanes<kFirstBit, kEndBit>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace sdpa::cuda
