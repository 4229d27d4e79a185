// NEON on aarch64: 32 registers of 16 bytes.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/pack.h"

#define SDPA_ISA neon

namespace sdpa::cpu::SDPA_ISA {

constexpr int kVectorBytes = 16;
// Each broadcast element takes a register of its own, which leaves 20 for sums.
constexpr int kRegisterTileVectors = 4;
constexpr int register_tile_rows(int vectors) { return vectors > 2 ? 5 : 8; }

using Floats = Pack<float, kVectorBytes>;
using WideWords = Pack<uint64_t, kVectorBytes>;
using PartialBytes = CopiedBytes<kVectorBytes>;

SDPA_INLINE Floats load_floats(const Half* from) {
  return (Floats)vcvt_f32_f16(read_unaligned<float16x4_t>(from));
}

SDPA_INLINE Floats load_floats(const BFloat16* from) {
  return (Floats)vshll_n_u16(read_unaligned<uint16x4_t>(from), 16);
}

SDPA_INLINE int16x4_t load_shorts(const void* bytes) {
  return vget_low_s16(vmovl_s8(vcreate_s8(read_unaligned<uint32_t>(bytes))));
}

SDPA_INLINE Floats load_floats(const Int8* from) {
  return (Floats)vcvtq_f32_s32(vmovl_s16(load_shorts(from)));
}

SDPA_INLINE Floats load_floats(const Float8* from) {
  const auto halves = float8_as_half((Pack<uint16_t, 8>)load_shorts(from));
  return kFloat8OverHalf * (Floats)vcvt_f32_f16((float16x4_t)halves);
}

SDPA_INLINE Floats load_floats(const Visibility* from) {
  const uint16x8_t flags = vmovl_u8(vcreate_u8(read_unaligned<uint32_t>(from)));
  const uint32x4_t hidden = vceqzq_u32(vmovl_u16(vget_low_u16(flags)));
  return (Floats)vandq_u32(hidden, vreinterpretq_u32_f32(vdupq_n_f32(-kInfinity<float>)));
}

SDPA_INLINE void store_halves(Half* to, Floats values) {
  write_unaligned(to, vcvt_f16_f32((float32x4_t)values));
}

struct WideProduct {
  SDPA_INLINE WideWords operator()(WideWords words, uint32_t factor) const {
    return (WideWords)vmull_n_u32(vmovn_u64((uint64x2_t)words), factor);
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
