// Vectors of float or double for the ISA in force: loads, stores, lane shuffles and reductions.
#pragma once

#ifndef SDPA_ISA
#include "cpu/simd/portable.h"
#endif

#include <tuple>
#include <utility>

#include "common/range.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
using Vector = Pack<Real, kVectorBytes>;

template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);

template <class Reals>
using LaneOf = std::decay_t<decltype(std::declval<Reals>()[0])>;

template <size_t kBytes>
using Unsigned =
    std::tuple_element_t<__builtin_ctz(kBytes), std::tuple<uint8_t, uint16_t, uint32_t, uint64_t>>;

// The unsigned integer vector with the same lanes.
template <class Reals>
using BitsOf = Vector<Unsigned<sizeof(LaneOf<Reals>)>>;

template <class Real>
SDPA_INLINE Vector<Real> splat(Real value) {
  return value - Vector<Real>{};  // Unlike adding zero, this keeps -0 and so costs nothing.
}

// 0, 1, 2, ...
template <class Lane>
SDPA_INLINE Vector<Lane> lane_numbers() {
  Vector<Lane> numbers{};
  SDPA_UNROLL for (int lane = 0; lane < kLanes<Lane>; ++lane) numbers[lane] = lane;
  return numbers;
}

// A NaN candidate is passed over.
template <class Reals>
SDPA_INLINE Reals max(Reals candidate, Reals so_far) {
  return candidate > so_far ? candidate : so_far;
}

template <class Reals>
SDPA_INLINE Reals min(Reals candidate, Reals so_far) {
  return candidate < so_far ? candidate : so_far;
}

template <class Reals>
SDPA_INLINE BitsOf<Reals> sign_bits() {
  return (BitsOf<Reals>)splat(LaneOf<Reals>{-0.0});
}

template <class Reals>
SDPA_INLINE Reals abs(Reals x) {
  return (Reals)((BitsOf<Reals>)x & ~sign_bits<Reals>());
}

// A full vector of consecutive elements, widened.
template <class Real, class Element>
SDPA_INLINE Vector<Real> load_as(const Element* from) {
  if constexpr (std::is_same_v<Real, Element>) {
    return read_unaligned<Vector<Real>>(from);
  } else if constexpr (std::is_same_v<Real, float>) {
    return load_floats(from);
  } else {
    Vector<Real> values{};
    for (int lane = 0; lane < kLanes<Real>; ++lane) values[lane] = widen(from[lane]);
    return values;
  }
}

template <class Element>
SDPA_INLINE Vector<Accumulator<Element>> load(const Element* from) {
  return load_as<Accumulator<Element>>(from);
}

template <class Element>
SDPA_INLINE void store(Element* to, Vector<Accumulator<Element>> values) {
  if constexpr (std::is_same_v<Element, Half>) {
    store_halves(to, values);
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    using Narrowed = Pack<uint16_t, kVectorBytes / 2>;
    const auto bits = bfloat16_bits<Vector<float>, Vector<uint32_t>>(values);
    write_unaligned(to, __builtin_convertvector(bits, Narrowed));
  } else {
    write_unaligned(to, values);
  }
}

SDPA_INLINE Vector<Pair> load(const Pair* from) { return read_unaligned<Vector<Pair>>(from); }
SDPA_INLINE void store(Pair* to, Vector<Pair> pairs) { write_unaligned(to, pairs); }

// It gathers in a register: a load that spans several recent stores has to wait for all of them.
template <class Real, class Element>
__attribute__((noinline)) Vector<Real> gather(const Element* from, int64_t stride, int64_t count) {
  using Lane = Unsigned<sizeof(Element)>;
  Pack<Lane, kLanes<Real> * sizeof(Lane)> lanes{};
  SDPA_UNROLL for (int lane = 0; lane < kLanes<Real>; ++lane) {
    if (lane < count) lanes[lane] = bit_cast<Lane>(from[lane * stride]);
  }
  Element elements[kLanes<Real>];
  write_unaligned(elements, lanes);
  return load_as<Real>(elements);
}

// Less than a vector of consecutive elements, and then elements of zero bits.
template <class Real, class Element>
SDPA_INLINE Vector<Real> load_first(const Element* from, int64_t count) {
  Element elements[kVectorBytes / sizeof(Element)];
  write_unaligned(elements, PartialBytes::load(from, count * sizeof(Element)));
  return load_as<Real>(elements);
}

// Up to a vector of elements at any stride. Lanes past the count read as an element of zero bits.
template <class Real, class Element>
SDPA_INLINE Vector<Real> load_some(const Element* from, int64_t stride, int64_t count) {
  if (__builtin_expect(stride != 1, false)) return gather<Real>(from, stride, count);
  if (__builtin_expect(count >= kLanes<Real>, true)) return load_as<Real>(from);
  return load_first<Real>(from, count);
}

// Up to a vector of consecutive elements.
template <class Element>
SDPA_INLINE void store_some(Element* to, Vector<Accumulator<Element>> values, int64_t count) {
  if (__builtin_expect(count >= kLanes<Accumulator<Element>>, true)) return store(to, values);
  Element elements[kVectorBytes / sizeof(Element)]{};
  store(elements, values);
  PartialBytes::store(to, read_unaligned<Vector<uint8_t>>(elements), count * sizeof(Element));
}

// Lane i of the result is lane Order::source(i) of a followed by b.
template <class Order, class Reals, size_t... kLane>
SDPA_INLINE Reals shuffle(Reals a, Reals b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Order::source(kLane)...);
#else
  return __builtin_shuffle(a, b, BitsOf<Reals>{Order::source(kLane)...});
#endif
}

template <class Order, class Reals>
SDPA_INLINE Reals shuffle(Reals a, Reals b) {
  return shuffle<Order>(a, b, std::make_index_sequence<kLanes<LaneOf<Reals>>>{});
}

// The even (or odd) blocks of kBlock lanes, from a and b in turn. Below 16 bytes, it is the lanes
// of the low (or high) half of every 16 bytes instead: that serves a transposition as well, and is
// one instruction everywhere.
template <class Real, unsigned kBlock, bool kOdd>
struct Interleaved {
  static constexpr unsigned source(unsigned lane) {
    constexpr unsigned kWidth = kLanes<Real>, kGroup = 16 / sizeof(Real);
    if (kBlock >= kGroup) return lane + (lane & kBlock ? kWidth - kBlock : 0) + kOdd * kBlock;
    return lane % 2 * kWidth + lane / kGroup * kGroup + (lane % kGroup + kOdd * kGroup) / 2;
  }
};

template <int kBlock, bool kOdd, class Reals>
SDPA_INLINE Reals interleave(Reals a, Reals b) {
  return shuffle<Interleaved<LaneOf<Reals>, kBlock, kOdd>>(a, b);
}

template <unsigned kBlock>
struct SwappedBlocks {
  static constexpr unsigned source(unsigned lane) { return lane ^ kBlock; }
};

// Transposes a square of lanes, by interleaving rows at halving distances.
template <class Reals, int kSize, int kBlock = kSize / 2>
SDPA_INLINE void transpose(Reals (&square)[kSize]) {
  static_assert(kSize == kLanes<LaneOf<Reals>>);
  SDPA_UNROLL for (int row = 0; row < kSize; ++row) {
    if (row & kBlock) continue;
    const Reals upper = square[row], lower = square[row + kBlock];
    square[row] = interleave<kBlock, false>(upper, lower);
    square[row + kBlock] = interleave<kBlock, true>(upper, lower);
  }
  if constexpr (kBlock > 1) transpose<Reals, kSize, kBlock / 2>(square);
}

// Lane i of the result is the sum of all lanes of square[i]: a transposition that adds as it goes,
// at a quarter of the cost of separate sums. Overwrites its argument.
template <class Reals, int kSize, int kBlock = kSize / 2>
SDPA_INLINE Reals sum_each(Reals (&square)[kSize]) {
  static_assert(kSize == kLanes<LaneOf<Reals>>);
  SDPA_UNROLL for (int row = 0; row < kBlock; ++row) {
    const Reals upper = square[row], lower = square[row + kBlock];
    square[row] = interleave<kBlock, false>(upper, lower) + interleave<kBlock, true>(upper, lower);
  }
  if constexpr (kBlock > 1) return sum_each<Reals, kSize, kBlock / 2>(square);
  return square[0];
}

template <class Reals, class Combine, int kBlock = kLanes<LaneOf<Reals>> / 2>
SDPA_INLINE LaneOf<Reals> reduce(Reals x, Combine combine) {
  x = combine(shuffle<SwappedBlocks<kBlock>>(x, x), x);
  if constexpr (kBlock > 1) return reduce<Reals, Combine, kBlock / 2>(x, combine);
  return x[0];
}

// Whether no bit of any lane is set.
template <class Lanes>
SDPA_INLINE bool is_zero(Lanes lanes) {
#ifdef SDPA_ISA_TESTS_BITS
  return has_no_bits((WideWords)lanes);
#else
  return reduce((WideWords)lanes, [](WideWords a, WideWords b) { return a | b; }) == 0;
#endif
}

template <class Reals>
SDPA_INLINE LaneOf<Reals> max_lane(Reals x) {
  return reduce(x, [](Reals a, Reals b) { return max(a, b); });
}

template <class Reals>
SDPA_INLINE LaneOf<Reals> min_lane(Reals x) {
  return -max_lane(-x);
}

template <class Reals>
SDPA_INLINE LaneOf<Reals> sum_lanes(Reals x) {
  return reduce(x, [](Reals a, Reals b) { return a + b; });
}

}  // namespace sdpa::cpu::SDPA_ISA
