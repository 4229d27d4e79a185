// One variant of a main kernel. gen/variants/cuda.py holds the table of them.
#pragma once

#include "cuda/shared_tile.cuh"

namespace sdpa::cuda {

template <class ElementType, int kDim, int kQueries, int kKeys, int kWarpCount, bool kOptions>
struct Traits {
  using Element = ElementType;
  static constexpr int kHeadDim = kDim, kQueryTile = kQueries, kKeyTile = kKeys;
  static constexpr int kWarps = kWarpCount, kThreads = kWarps * kWarpSize;
  static constexpr bool kHasOptions = kOptions;

  using QueryTile = SharedTile<Element, kQueryTile, kHeadDim>;
  using KeyTile = SharedTile<Element, kKeyTile, kHeadDim>;

  static CUTE_DEVICE bool uses(Option option, const Plan& plan) {
    return kHasOptions && (plan.options & option);
  }

  template <class Shared, class Arguments>
  static Kernel<Arguments> describe(void (*entry)(Arguments)) {
    return {entry,      Element::kDtype, kHeadDim, kHasOptions,
            kQueryTile, kKeyTile,        kThreads, sizeof(Shared)};
  }
};

}  // namespace sdpa::cuda
