// The element types that tensors store, and their scalar conversions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "common/params.h"

namespace sdpa::cpu {

// Enumerations, so that they copy like integers but never convert to numbers by accident.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class Int8 : int8_t {};
enum class Float8 : uint8_t {};      // e4m3fn: it has no infinity, and all ones are NaN.
enum class Visibility : uint8_t {};  // A boolean mask's element: reads as a bias of 0 or -inf.

using Pair = uint32_t;  // Two bfloat16, the first in the low half.

// The type in which sums of an element type are kept.
template <class Element>
using Accumulator = std::conditional_t<std::is_same_v<Element, double>, double, float>;

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class To, class From>
inline __attribute__((always_inline)) To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The 16-bit conversions are branch-free and templated, so that they serve scalars (float and
// uint32_t) and vectors of them alike. Rounding is to nearest, ties to even.

template <class Floats, class Bits>
inline __attribute__((always_inline)) Bits bfloat16_bits(Floats value) {
  const Bits bits = bit_cast<Bits>(value);
  const Bits rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return value == value ? rounded : (bits >> 16) | 0x40;
}

template <class Floats, class Bits>
inline __attribute__((always_inline)) Bits half_bits(Floats value) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const Bits sign = (bit_cast<Bits>(value) >> 16) & 0x8000;
  const Bits bits = bit_cast<Bits>(value) & 0x7FFFFFFF;
  const Floats size = bit_cast<Floats>(bits);
  const Bits normal = (bits - kRebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // Floats in [0.5, 1) are spaced like subnormal halves, so the adder does the rounding.
  const Bits subnormal = bit_cast<Bits>(size + 0.5f) & 0x7FF;
  const Bits infinity = Bits{} + 0x7C00;
  const Bits beyond = size == size ? infinity : infinity | 0x200;
  return sign | (size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond);
}

template <class Floats, class Bits>
inline __attribute__((always_inline)) Floats half_value(Bits bits) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const Bits exponent = bits & 0x7C00;
  const Bits normal = ((bits & 0x7FFF) << 13) + kRebias;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Floats>(normal + (1 << 23)) - 0x1p-14f);
  const Bits size = exponent == 0 ? subnormal : exponent == 0x7C00 ? normal + kRebias : normal;
  return bit_cast<Floats>(size | ((bits & 0x8000) << 16));
}

// Of a Float8 that is sign-extended to 16 bits: the half that is 1 / kFloat8OverHalf of it. After
// the shift, the exponent's top bit is a copy of the sign. The sum flips it only for a NaN.
constexpr float kFloat8OverHalf = 256;
template <class Shorts>
inline __attribute__((always_inline)) Shorts float8_as_half(Shorts extended) {
  const Shorts shifted = extended << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

inline double widen(double element) { return element; }
inline float widen(float element) { return element; }
inline float widen(Half element) { return half_value<float>(static_cast<uint32_t>(element)); }
inline float widen(BFloat16 element) {
  return bit_cast<float>(static_cast<uint32_t>(element) << 16);
}
inline float widen(Int8 element) { return static_cast<int8_t>(element); }
inline float widen(Float8 element) {
  const uint16_t bits = float8_as_half<uint16_t>(static_cast<int8_t>(element));
  return kFloat8OverHalf * widen(static_cast<Half>(bits));
}
inline float widen(Visibility element) { return element == Visibility{} ? -kInfinity<float> : 0; }

template <class Element>
Element narrow(Accumulator<Element> value) {
  if constexpr (std::is_same_v<Element, Half>) {
    return static_cast<Half>(half_bits<float, uint32_t>(value));
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return static_cast<BFloat16>(bfloat16_bits<float, uint32_t>(value));
  } else {
    return value;
  }
}

// Calls visit(Element{}) with the dtype's element type, one of those that accumulate in Real.
template <class Real, class Visit>
inline __attribute__((always_inline)) auto with_element(Dtype dtype, Visit&& visit) {
  constexpr bool kInFloat = std::is_same_v<Real, float>;
  switch (dtype) {
    case Dtype::kFloat16:
      if constexpr (kInFloat) return visit(Half{});
      break;
    case Dtype::kBFloat16:
      if constexpr (kInFloat) return visit(BFloat16{});
      break;
    case Dtype::kFloat32:
      if constexpr (kInFloat) return visit(float{});
      break;
    case Dtype::kFloat64:
      if constexpr (!kInFloat) return visit(double{});
      break;
    case Dtype::kBool:
    case Dtype::kInt8:
    case Dtype::kFloat8:
      break;
  }
  unexpected(dtype);
}

// The same for keys and values that come with scales.
template <class Visit>
inline __attribute__((always_inline)) auto with_byte(Dtype dtype, Visit&& visit) {
  if (dtype == Dtype::kInt8) return visit(Int8{});
  if (dtype == Dtype::kFloat8) return visit(Float8{});
  unexpected(dtype);
}

// The same for a mask, which may also be boolean or float32.
template <class Real, class Visit>
inline __attribute__((always_inline)) auto with_mask_element(Dtype dtype, Visit&& visit) {
  if (dtype == Dtype::kBool) return visit(Visibility{});
  if constexpr (std::is_same_v<Real, double>) {
    if (dtype == Dtype::kFloat32) return visit(float{});
  }
  return with_element<Real>(dtype, visit);
}

}  // namespace sdpa::cpu
