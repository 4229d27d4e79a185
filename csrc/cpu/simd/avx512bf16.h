// AVX-512 with BF16 dot products, for the tiled kernels in bfloat16.
#pragma once

#define SDPA_ISA avx512bf16

#include "cpu/simd/avx512_pairs.h"

namespace sdpa::cpu::SDPA_ISA {

SDPA_INLINE Floats multiply_add(Vector<Pair> a, Vector<Pair> b, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

}  // namespace sdpa::cpu::SDPA_ISA

#include "cpu/gemm.h"

namespace sdpa::cpu::SDPA_ISA {
using PairMultiplier = VectorPairMultiplier<Pair>;
}

#include "cpu/paired_products.h"
