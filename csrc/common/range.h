// Half-open index ranges, and the integer arithmetic of tiling them.
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace sdpa {

SDPA_HOST_DEVICE constexpr int64_t smaller(int64_t a, int64_t b) { return b < a ? b : a; }
SDPA_HOST_DEVICE constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
SDPA_HOST_DEVICE constexpr int64_t ceil_div(int64_t n, int64_t step) {
  return (n + step - 1) / step;
}
SDPA_HOST_DEVICE constexpr int64_t round_up(int64_t n, int64_t step) {
  return ceil_div(n, step) * step;
}

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  SDPA_HOST_DEVICE bool empty() const { return end <= begin; }
  SDPA_HOST_DEVICE int64_t size() const { return empty() ? 0 : end - begin; }
  SDPA_HOST_DEVICE Range shifted(int64_t offset) const { return {begin + offset, end + offset}; }

  SDPA_HOST_DEVICE Range intersect(Range other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }

  // The least range that holds both.
  SDPA_HOST_DEVICE Range hull(Range other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {smaller(begin, other.begin), larger(end, other.end)};
  }

  // The indices of the aligned tiles that this range touches.
  SDPA_HOST_DEVICE Range tiles(int64_t tile_size) const {
    return empty() ? Range{} : Range{begin / tile_size, ceil_div(end, tile_size)};
  }

  // The part of this range within one aligned tile.
  SDPA_HOST_DEVICE Range tile(int64_t index, int64_t tile_size) const {
    return intersect({index * tile_size, (index + 1) * tile_size});
  }
};

}  // namespace sdpa
