// ldmatrix.x4, with and without transposing.
#pragma once

#include <cuda_runtime.h>

#include <cute/numeric/int.hpp>

namespace cute {

template <emulator::Instruction kInstruction>
struct EmulatedMatrixLoad {
  __attribute__((noinline)) static void copy(const uint128_t& line, uint32_t& d0, uint32_t& d1,
                                             uint32_t& d2, uint32_t& d3) {
    emulator::check_shared(&line, sizeof(line));
    emulator::MatrixLoad operands;
    operands.address = &line;
    std::memcpy(operands.line, &line, sizeof(line));
    emulator::across_warp(kInstruction, &operands);
    d0 = operands.result[0], d1 = operands.result[1], d2 = operands.result[2],
    d3 = operands.result[3];
  }
};

using SM75_U32x4_LDSM_N = EmulatedMatrixLoad<emulator::load_matrices>;
using SM75_U16x8_LDSM_T = EmulatedMatrixLoad<emulator::load_matrices_transposed>;

}  // namespace cute
