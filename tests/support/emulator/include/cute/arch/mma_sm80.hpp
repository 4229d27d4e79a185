// mma.m16n8k16 with float32 sums.
#pragma once

#include <cuda_runtime.h>

namespace cute {

template <emulator::Instruction kInstruction>
struct EmulatedProduct {
  static void fma(float& d0, float& d1, float& d2, float& d3, uint32_t a0, uint32_t a1, uint32_t a2,
                  uint32_t a3, uint32_t b0, uint32_t b1, float c0, float c1, float c2, float c3) {
    emulator::Product operands{{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
    emulator::across_warp(kInstruction, &operands);
    d0 = operands.c[0], d1 = operands.c[1], d2 = operands.c[2], d3 = operands.c[3];
  }
};

using SM80_16x8x16_F32F16F16F32_TN = EmulatedProduct<emulator::multiply_float16>;
using SM80_16x8x16_F32BF16BF16F32_TN = EmulatedProduct<emulator::multiply_bfloat16>;

}  // namespace cute
