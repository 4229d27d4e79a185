// AVX512-BF16's rounding of floats into pairs of bfloat16, for the ISAs that multiply those.
#pragma once

#include "cpu/simd/avx512.h"
#include "cpu/simd/vector.h"

namespace sdpa::cpu::SDPA_ISA {

// (low[0], low[1]), (low[2], low[3]), ..., and then the same of high.
SDPA_INLINE Vector<Pair> pair_neighbours(Floats low, Floats high) {
  return (Vector<Pair>)_mm512_cvtne2ps_pbh(high, low);
}

// (first[0], second[0]), (first[1], second[1]), ...
SDPA_INLINE Vector<Pair> pair_lanes(Floats first, Floats second) {
  const Vector<Pair> sources = lane_numbers<Pair>() | (lane_numbers<Pair>() + kLanes<Pair>) << 16;
  return (Vector<Pair>)_mm512_permutexvar_epi16((__m512i)sources,
                                                (__m512i)pair_neighbours(first, second));
}

}  // namespace sdpa::cpu::SDPA_ISA
