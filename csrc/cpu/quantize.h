// Rows of 8-bit numbers with one scale each. sdpa/_ops/quantize.py must give the same bits.
#pragma once

#include <algorithm>

#include "cpu/elements.h"

namespace sdpa::cpu {

// Both round to nearest, ties to even, a number that lies in their range.
inline void round_into(Int8& to, float value) {
  constexpr float kWholeNumbers = 0x1.8p23f;  // Floats around it are one apart.
  to = static_cast<Int8>(bit_cast<uint32_t>(value + kWholeNumbers) & 0xFF);
}

inline void round_into(Float8& to, float value) {
  constexpr uint32_t kRebias = (127 - 7) << 23;
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 24) & 0x80;
  const uint32_t bits = bit_cast<uint32_t>(value) & 0x7FFFFFFF;
  const float size = bit_cast<float>(bits);
  const uint32_t normal = (bits - kRebias + 0x7FFFF + ((bits >> 20) & 1)) >> 20;
  // Floats from 2^14 on are spaced like its subnormals, so the adder does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0x1p14f) & 0xF;
  to = static_cast<Float8>(sign | (size < 0x1p-6f ? subnormal : normal));
}

// Returns the scale. A row that holds a NaN or an infinity stores zeros, under a scale of NaN.
template <class Byte>
float quantize_row(const float* row, int64_t dim, Byte* to, int64_t stride) {
  constexpr float kLargest = std::is_same_v<Byte, Int8> ? 127 : 448;
  int32_t largest_bits = 0;  // They are in the order of the sizes, with NaN last.
  for (int64_t d = 0; d < dim; ++d)
    largest_bits = std::max(largest_bits, bit_cast<int32_t>(row[d]) & 0x7FFFFFFF);
  const float scale = bit_cast<float>(largest_bits) / kLargest;
  if (!std::isnormal(scale)) {
    for (int64_t d = 0; d < dim; ++d) to[d * stride] = Byte{};
    return std::isfinite(scale) ? 0 : std::numeric_limits<float>::quiet_NaN();
  }
  for (int64_t d = 0; d < dim; ++d) round_into(to[d * stride], row[d] / scale);
  return scale;
}

}  // namespace sdpa::cpu
