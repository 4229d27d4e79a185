// AVX-512 (F, BW, DQ, VL): 32 registers of 64 bytes.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/pack.h"

#ifndef SDPA_ISA  // Its extensions name themselves.
#define SDPA_ISA avx512
#endif
#define SDPA_ISA_SCALES_BY_POWERS_OF_TWO
#define SDPA_ISA_TESTS_BITS

namespace sdpa::cpu::SDPA_ISA {

constexpr int kVectorBytes = 64;
constexpr int kRegisterTileVectors = 4;
constexpr int register_tile_rows(int vectors) { return vectors == 4 ? 6 : 8; }

using Floats = Pack<float, kVectorBytes>;
using Doubles = Pack<double, kVectorBytes>;
using WideWords = Pack<uint64_t, kVectorBytes>;

SDPA_INLINE Floats load_floats(const Half* from) {
  return _mm512_cvtph_ps(read_unaligned<__m256i>(from));
}

SDPA_INLINE Floats load_floats(const BFloat16* from) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(read_unaligned<__m256i>(from)), 16);
}

SDPA_INLINE Floats load_floats(const Int8* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read_unaligned<__m128i>(from)));
}

SDPA_INLINE Floats load_floats(const Float8* from) {
  const auto shorts = (Pack<uint16_t, 32>)_mm256_cvtepi8_epi16(read_unaligned<__m128i>(from));
  return kFloat8OverHalf * _mm512_cvtph_ps((__m256i)float8_as_half(shorts));
}

SDPA_INLINE Floats load_floats(const Visibility* from) {
  const __m128i bytes = read_unaligned<__m128i>(from);
  return _mm512_maskz_mov_ps(_mm_testn_epi8_mask(bytes, bytes), _mm512_set1_ps(-kInfinity<float>));
}

SDPA_INLINE void store_halves(Half* to, Floats values) {
  write_unaligned(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

// For counts below 64. A masked access waits for every cache line that it spans, even one whose
// bytes are all masked off, so short ones use half a vector.
struct PartialBytes {
  using Bytes = Pack<uint8_t, kVectorBytes>;
  static SDPA_INLINE __mmask64 first(int64_t count) { return (uint64_t{1} << count) - 1; }
  static SDPA_INLINE int64_t span(int64_t count) { return count > 32 ? 64 : 32; }
  static SDPA_INLINE Bytes load(const void* from, int64_t count) {
    if (span(count) == 64) return (Bytes)_mm512_maskz_loadu_epi8(first(count), from);
    return (Bytes)_mm512_zextsi256_si512(_mm256_maskz_loadu_epi8(first(count), from));
  }
  static SDPA_INLINE void store(void* to, Bytes bytes, int64_t count) {
    if (span(count) == 64) return _mm512_mask_storeu_epi8(to, first(count), (__m512i)bytes);
    _mm256_mask_storeu_epi8(to, first(count), _mm512_castsi512_si256((__m512i)bytes));
  }
};

SDPA_INLINE bool has_no_bits(WideWords words) {
  return _mm512_test_epi32_mask((__m512i)words, (__m512i)words) == 0;
}

struct WideProduct {
  SDPA_INLINE WideWords operator()(WideWords words, uint32_t factor) const {
    return (WideWords)_mm512_mul_epu32((__m512i)words, _mm512_set1_epi64(factor));
  }
};

// e^x = 2^(whole + fraction), with the fraction in [-0.5, 0.5]. These instructions accept -inf.
template <class Reals>
class SplitExponent {
  static constexpr bool kSingle = std::is_same_v<Reals, Floats>;
  static constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

 public:
  SDPA_INLINE explicit SplitExponent(Reals x) {
    if constexpr (kSingle) {
      x *= float(1 / kLn2);
      whole_ = _mm512_roundscale_ps(x, kNearest);
      fraction = _mm512_reduce_ps(x, kNearest);
    } else {
      x *= 1 / kLn2;
      whole_ = _mm512_roundscale_pd(x, kNearest);
      fraction = _mm512_reduce_pd(x, kNearest);
    }
  }

  // value * 2^whole
  SDPA_INLINE Reals scale(Reals value) const {
    if constexpr (kSingle) {
      return _mm512_scalef_ps(value, whole_);
    } else {
      return _mm512_scalef_pd(value, whole_);
    }
  }

  Reals fraction;

 private:
  Reals whole_;
};

}  // namespace sdpa::cpu::SDPA_ISA
