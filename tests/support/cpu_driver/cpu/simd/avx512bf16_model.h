// The counterpart of avx512bf16.h, for any CPU.
#pragma once

#define SDPA_ISA avx512bf16_model

#include "cpu/simd/model_pairs.h"

namespace sdpa::cpu::SDPA_ISA {

__attribute__((noinline)) inline Floats multiply_add(Vector<Pair> a, Vector<Pair> b, Floats sum) {
  for (int lane = 0; lane < kLanes<Pair>; ++lane) {
    sum[lane] = test::add_dot_product(a[lane], b[lane], sum[lane]);
  }
  return sum;
}

}  // namespace sdpa::cpu::SDPA_ISA

#include "cpu/gemm.h"

namespace sdpa::cpu::SDPA_ISA {
using PairMultiplier = VectorPairMultiplier<Pair>;
}

#include "cpu/paired_products.h"
