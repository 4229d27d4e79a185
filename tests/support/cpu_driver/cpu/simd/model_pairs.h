// The counterpart of avx512_pairs.h, for any CPU.
#pragma once

#define SDPA_PORTABLE_VECTOR_BYTES 64

#include "cpu/simd/portable.h"
#include "cpu/simd/vector.h"
#include "instruction_models.h"

namespace sdpa::cpu::SDPA_ISA {

inline Pair rounded_pair(float first, float second) {
  return test::round_to_bfloat16(first) | test::round_to_bfloat16(second) << 16;
}

__attribute__((noinline)) inline Vector<Pair> pair_neighbours(Floats low, Floats high) {
  constexpr int kHalf = kLanes<Pair> / 2;
  Vector<Pair> pairs{};
  for (int lane = 0; lane < kHalf; ++lane) {
    pairs[lane] = rounded_pair(low[2 * lane], low[2 * lane + 1]);
    pairs[kHalf + lane] = rounded_pair(high[2 * lane], high[2 * lane + 1]);
  }
  return pairs;
}

__attribute__((noinline)) inline Vector<Pair> pair_lanes(Floats first, Floats second) {
  Vector<Pair> pairs{};
  for (int lane = 0; lane < kLanes<Pair>; ++lane)
    pairs[lane] = rounded_pair(first[lane], second[lane]);
  return pairs;
}

}  // namespace sdpa::cpu::SDPA_ISA
