// A routine's loads from captured tensors, and its additions to their gradients. Neither leaves
// the tensor, whatever the offsets are.
//
// Neighbouring scores mostly index neighbouring elements, or the same one, so each vector of
// offsets is tested for those patterns before it is taken apart.
#pragma once

#include "cpu/programs/arithmetic.h"
#include "cpu/programs/interpreter.h"

namespace sdpa::cpu::SDPA_ISA {

enum class Truth : uint8_t {};  // A boolean tensor's element.

template <class Real>
class Access {
  using Reals = Vector<Real>;
  using Integers = typename Lanes<Real>::Integers;
  using Bits = typename Lanes<Real>::Bits;
  static constexpr int kWidth = kLanes<Real>;

 public:
  static void load(const Capture& capture, uint64_t span, const Lanes<Real>& lanes) {
    const auto as = [&](auto element) {
      load(static_cast<const decltype(element)*>(capture.data), span, lanes);
    };
    // clang-format off
    switch (capture.type) {
      case Type::kBool:     return as(Truth{});
      case Type::kUint8:    return as(uint8_t{});
      case Type::kInt8:     return as(int8_t{});
      case Type::kInt16:    return as(int16_t{});
      case Type::kInt32:    return as(int32_t{});
      case Type::kInt64:    return as(int64_t{});
      case Type::kFloat16:  return as(Half{});
      case Type::kBFloat16: return as(BFloat16{});
      case Type::kFloat32:  return as(float{});
      case Type::kFloat64:  return as(double{});
    }
    // clang-format on
  }

  // An offset outside the gradient adds nothing.
  static void accumulate(GradientSums sums, uint64_t size, const Lanes<Real>& lanes) {
    if (sums.is_double) return accumulate(static_cast<double*>(sums.data), size, lanes);
    accumulate(static_cast<float*>(sums.data), size, lanes);
  }

 private:
  template <class Sum>
  static void accumulate(Sum* sums, uint64_t size, Lanes<Real> lanes) {
    using Sums = Pack<Sum, kWidth * sizeof(Sum)>;
    for (int64_t i = 0; i < lanes.vectors; ++i) {
      const Offsets offsets(lanes.a.at(i));
      Reals terms = lanes.b[i];
      // Terms for the same elements add up here first.
      while (i + 1 < lanes.vectors && is_zero((Bits)lanes.a[i] ^ (Bits)lanes.a[i + 1]))
        terms += lanes.b[++i];
      if (offsets.are_equal() && offsets.first < size) {
        sums[offsets.first] += sum_lanes(terms);
      } else if (offsets.rise_within(size)) {
        Sums total;
        std::memcpy(&total, sums + offsets.first, sizeof total);
        total += __builtin_convertvector(terms, Sums);
        std::memcpy(sums + offsets.first, &total, sizeof total);
      } else {
        for (int lane = 0; lane < kWidth; ++lane) {
          if (offsets[lane] < size) sums[offsets[lane]] += terms[lane];
        }
      }
    }
  }

  // Negative ones read as huge.
  struct Offsets {
    SDPA_INLINE explicit Offsets(const Real* stored)
        : stored(stored),
          first((*this)[0]),
          steps(read_unaligned<Bits>(stored) - LaneOf<Bits>(first)) {}

    SDPA_INLINE uint64_t operator[](int lane) const {
      return read_unaligned<LaneOf<Integers>>(stored + lane);
    }
    SDPA_INLINE bool are_equal() const { return is_zero(steps); }
    SDPA_INLINE bool rise_within(uint64_t size) const {
      return is_zero(steps - lane_numbers<LaneOf<Bits>>()) && first < size &&
             size - first >= kWidth;
    }
    SDPA_INLINE bool fall_within(uint64_t size) const {
      return is_zero(steps + lane_numbers<LaneOf<Bits>>()) && first < size && first >= kWidth - 1;
    }

    const Real* stored;
    uint64_t first;
    Bits steps;
  };

  struct Reversed {
    static constexpr unsigned source(unsigned lane) { return kWidth - 1 - lane; }
  };

  template <class Element>
  static SDPA_INLINE auto lane_of(Element element) {
    using Integer = LaneOf<Integers>;
    if constexpr (std::is_same_v<Element, Truth>)
      return -Integer(element != Truth{});
    else if constexpr (std::is_integral_v<Element>)
      return Integer(element);
    else
      return Real(widen(element));
  }

  template <class Element>
  static SDPA_INLINE Reals consecutive(const Element* from) {
    if constexpr (std::is_same_v<Element, Truth>) {
      return (Reals)((Integers)consecutive(reinterpret_cast<const uint8_t*>(from)) != 0);
    } else if constexpr (std::is_enum_v<Element>) {
      return load_as<Real>(from);
    } else {
      Pack<Element, kWidth * sizeof(Element)> elements;
      std::memcpy(&elements, from, sizeof elements);
      return (Reals) __builtin_convertvector(elements, Vector<decltype(lane_of(*from))>);
    }
  }

  template <class Element>
  static __attribute__((noinline)) void load(const Element* data, uint64_t span,
                                             Lanes<Real> lanes) {
    for (int64_t i = 0; i < lanes.vectors; ++i) {
      const Offsets offsets(lanes.a.at(i));
      const auto element = [&](int lane) {
        return lane_of(data[std::min(offsets[lane], span - 1)]);
      };
      if (offsets.rise_within(span)) {
        lanes.to.set(i, consecutive(data + offsets.first));
      } else if (offsets.are_equal()) {
        lanes.to.set(i, (Reals)splat(element(0)));
      } else if (offsets.fall_within(span)) {
        const Reals backwards = consecutive(data + offsets.first - (kWidth - 1));
        lanes.to.set(i, shuffle<Reversed>(backwards, backwards));
      } else {
        Vector<decltype(element(0))> gathered{};
        SDPA_UNROLL for (int lane = 0; lane < kWidth; ++lane) gathered[lane] = element(lane);
        lanes.to.set(i, (Reals)gathered);
      }
    }
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
