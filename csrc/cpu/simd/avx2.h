// AVX2 with FMA and F16C: 16 registers of 32 bytes.
#pragma once

#include <immintrin.h>

#include "cpu/simd/pack.h"

#define SDPA_ISA avx2
#define SDPA_ISA_TESTS_BITS

namespace sdpa::cpu::SDPA_ISA {

constexpr int kVectorBytes = 32;
constexpr int kRegisterTileVectors = 2;
constexpr int register_tile_rows(int vectors) { return vectors == 2 ? 6 : 8; }

using Floats = Pack<float, kVectorBytes>;
using WideWords = Pack<uint64_t, kVectorBytes>;

// Masks select whole words. They serve loads alone, since AMD CPUs are slow at masked stores.
struct PartialBytes : CopiedBytes<kVectorBytes> {
  using Bytes = Pack<uint8_t, kVectorBytes>;
  static SDPA_INLINE int64_t span(int64_t count) { return count % 4 ? count : kVectorBytes; }
  static SDPA_INLINE Bytes load(const void* from, int64_t count) {
    if (count % 4) return CopiedBytes::load(from, count);
    const Pack<int32_t, kVectorBytes> offsets{0, 4, 8, 12, 16, 20, 24, 28};
    return (Bytes)_mm256_maskload_epi32(static_cast<const int*>(from),
                                        (__m256i)(offsets < static_cast<int32_t>(count)));
  }
};

// As in vector.h. Left to itself, GCC compares and blends where one operand is a constant.
SDPA_INLINE Floats max(Floats candidate, Floats so_far) { return _mm256_max_ps(candidate, so_far); }
SDPA_INLINE Floats min(Floats candidate, Floats so_far) { return _mm256_min_ps(candidate, so_far); }

SDPA_INLINE Floats load_floats(const Half* from) {
  return _mm256_cvtph_ps(read_unaligned<__m128i>(from));
}

SDPA_INLINE Floats load_floats(const BFloat16* from) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(read_unaligned<__m128i>(from)), 16);
}

SDPA_INLINE __m128i load_bytes(const void* from) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(from));
}

SDPA_INLINE Floats load_floats(const Int8* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_bytes(from)));
}

SDPA_INLINE Floats load_floats(const Float8* from) {
  const auto shorts = (Pack<uint16_t, 16>)_mm_cvtepi8_epi16(load_bytes(from));
  return kFloat8OverHalf * _mm256_cvtph_ps((__m128i)float8_as_half(shorts));
}

SDPA_INLINE Floats load_floats(const Visibility* from) {
  const __m256i flags = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_unaligned<int64_t>(from)));
  const __m256i hidden = _mm256_cmpeq_epi32(flags, _mm256_setzero_si256());
  return _mm256_and_ps((__m256)hidden, _mm256_set1_ps(-kInfinity<float>));
}

SDPA_INLINE void store_halves(Half* to, Floats values) {
  write_unaligned(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

SDPA_INLINE bool has_no_bits(WideWords words) {
  return _mm256_testz_si256((__m256i)words, (__m256i)words);
}

struct WideProduct {
  SDPA_INLINE WideWords operator()(WideWords words, uint32_t factor) const {
    return (WideWords)_mm256_mul_epu32((__m256i)words, _mm256_set1_epi64x(factor));
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
