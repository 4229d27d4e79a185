// Holds the emulated instructions against NVIDIA's own description of them: CuTe's traits.
// Without this, the kernels and the emulator could share a misreading of the PTX ISA.
#include <cstdio>
#include <cstring>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "emulator.h"

emulator::Counts emulator::counts;

namespace {

using emulator::kLanes;

template <class Operands>
void run(emulator::Instruction instruction, Operands (&lanes)[kLanes]) {
  void* pointers[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) pointers[lane] = &lanes[lane];
  instruction(pointers);
}

// Small integers, whose products are exact in every type.
int element(int index, int salt) { return (index * index * salt + index / 7) % 31 - 15; }

// The traits map (lane, value) to an index into a column-major 16 x 16 A, 8 x 16 B or 16 x 8 C.
template <class Atom>
int count_wrong_products(emulator::Instruction instruction) {
  using Traits = cute::MMA_Traits<Atom>;
  using Element = typename Traits::ValTypeA;
  emulator::Product lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    Element a[8], b[4];
    for (int i = 0; i < 8; ++i) a[i] = Element(element(typename Traits::ALayout{}(lane, i), 3));
    for (int i = 0; i < 4; ++i) {
      b[i] = Element(element(typename Traits::BLayout{}(lane, i), 5));
      lanes[lane].c[i] = typename Traits::CLayout{}(lane, i);
    }
    std::memcpy(lanes[lane].a, a, sizeof(a));
    std::memcpy(lanes[lane].b, b, sizeof(b));
  }
  run(instruction, lanes);

  int wrong = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int index = typename Traits::CLayout{}(lane, i);
      int sum = index;
      for (int k = 0; k < 16; ++k)
        sum += element(index % 16 + 16 * k, 3) * element(index / 16 + 8 * k, 5);
      wrong += lanes[lane].c[i] != sum;
    }
  }
  return wrong;
}

// The traits number the bits that each lane points at, and those that it receives.
template <class Atom>
int count_wrong_loads(emulator::Instruction instruction) {
  using Traits = cute::Copy_Traits<Atom>;
  emulator::MatrixLoad lanes[kLanes] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) lanes[lane].line[i] = typename Traits::SrcLayout{}(lane, 16 * i);
  }
  run(instruction, lanes);

  int wrong = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const int received = lanes[lane].result[i / 2] >> (i % 2 * 16) & 0xffff;
      wrong += received != typename Traits::DstLayout{}(lane, 16 * i);
    }
  }
  return wrong;
}

}  // namespace

// Prints how many values each instruction gets wrong, and then each of two mismatched pairs.
int main() {
  using namespace cute;
  using namespace emulator;
  std::printf("%d %d %d %d %d %d\n",
              count_wrong_products<SM80_16x8x16_F32F16F16F32_TN>(multiply_float16),
              count_wrong_products<SM80_16x8x16_F32BF16BF16F32_TN>(multiply_bfloat16),
              count_wrong_loads<SM75_U32x4_LDSM_N>(load_matrices),
              count_wrong_loads<SM75_U16x8_LDSM_T>(load_matrices_transposed),
              count_wrong_products<SM80_16x8x16_F32F16F16F32_TN>(multiply_bfloat16),
              count_wrong_loads<SM75_U32x4_LDSM_N>(load_matrices_transposed));
}
