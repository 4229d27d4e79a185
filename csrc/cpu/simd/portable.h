// No intrinsics: the compiler lowers 16-byte vectors to whatever the baseline has.
#pragma once

#include "cpu/simd/pack.h"

// A model of another ISA may build on this one, under its own name and with its own width.
#ifndef SDPA_ISA
#define SDPA_ISA portable
#define SDPA_PORTABLE_VECTOR_BYTES 16
#endif

namespace sdpa::cpu::SDPA_ISA {

constexpr int kVectorBytes = SDPA_PORTABLE_VECTOR_BYTES;
// SSE2 has 16 registers and no FMA, so each product needs a spare one.
constexpr int kRegisterTileVectors = 4;
constexpr int register_tile_rows(int vectors) { return 8 / vectors; }

using Floats = Pack<float, kVectorBytes>;
using Words = Pack<uint32_t, kVectorBytes>;
using WideWords = Pack<uint64_t, kVectorBytes>;
using PartialBytes = CopiedBytes<kVectorBytes>;

template <class Narrow>
SDPA_INLINE Words load_words(const void* from) {
  return __builtin_convertvector(
      (read_unaligned<Pack<Narrow, kVectorBytes / 4 * sizeof(Narrow)>>(from)), Words);
}

SDPA_INLINE Floats load_floats(const Half* from) {
  return half_value<Floats>(load_words<uint16_t>(from));
}

SDPA_INLINE Floats load_floats(const BFloat16* from) {
  return (Floats)(load_words<uint16_t>(from) << 16);
}

SDPA_INLINE Floats load_floats(const Int8* from) {
  return __builtin_convertvector((Pack<int32_t, kVectorBytes>)load_words<int8_t>(from), Floats);
}

SDPA_INLINE Floats load_floats(const Float8* from) {
  return kFloat8OverHalf * half_value<Floats>(float8_as_half(load_words<int8_t>(from)));
}

SDPA_INLINE Floats load_floats(const Visibility* from) {
  return load_words<uint8_t>(from) == 0 ? Floats{} - kInfinity<float> : Floats{};
}

SDPA_INLINE void store_halves(Half* to, Floats values) {
  using Halves = Pack<uint16_t, kVectorBytes / 2>;
  write_unaligned(to, __builtin_convertvector((half_bits<Floats, Words>(values)), Halves));
}

struct WideProduct {
  SDPA_INLINE WideWords operator()(WideWords words, uint32_t factor) const {
    return (words & 0xFFFFFFFF) * uint64_t{factor};
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
