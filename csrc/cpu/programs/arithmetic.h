// A routine's arithmetic steps. Each runs over whole registers, which spreads the cost of choosing
// it over many vectors.
#pragma once

#include "cpu/programs/routine.h"
#include "cpu/simd/functions.h"

namespace sdpa::cpu::SDPA_ISA {

// A run of vectors. With a step of zero, they are all the same one.
template <class Real>
struct Cursor {
  Real* first;
  int64_t step;

  SDPA_INLINE Real* at(int64_t i) const { return first + i * step; }
  SDPA_INLINE Vector<Real> operator[](int64_t i) const { return load(at(i)); }
  SDPA_INLINE void set(int64_t i, Vector<Real> values) const { store(at(i), values); }
};

// The registers of one step. A lane holds a Real, or an integer of that size. True is all ones.
template <class Real>
struct Lanes {
  using Reals = Vector<Real>;
  using Integers = elementary::IntegersOf<Reals>;
  using Bits = BitsOf<Reals>;  // Their sums may wrap round.

  Cursor<Real> to, a, b, c;
  int64_t vectors;

  // to = function(a), or function(a, b), with the lanes read as Given.
  template <class Given, class Function>
  SDPA_INLINE void map(Function function) const {
    const auto [into, left, right, _, count] = *this;
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (std::is_invocable_v<Function, Given>) {
        into.set(i, (Reals)function((Given)left[i]));
      } else {
        into.set(i, (Reals)function((Given)left[i], (Given)right[i]));
      }
    }
  }
};

template <class Real>
void select_lanes(const Lanes<Real>& lanes) {
  using Bits = typename Lanes<Real>::Bits;
  const auto [into, conditions, if_true, if_false, count] = lanes;
  for (int64_t i = 0; i < count; ++i) {
    const Bits condition = (Bits)conditions[i];
    into.set(i, (Vector<Real>)((condition & (Bits)if_true[i]) | (~condition & (Bits)if_false[i])));
  }
}

// As Python rounds it. Dividing by zero gives zero, and the program reports it as a fault.
template <class Real>
void divide_integers(const Step& step, const Lanes<Real>& lanes) {
  using Integers = typename Lanes<Real>::Integers;
  using Bits = typename Lanes<Real>::Bits;
  const auto divide = [&](auto quotient_of) SDPA_INLINED {
    const bool wants_remainder = step.op == Op::kRemainder;
    lanes.template map<Integers>([=](Integers a, Integers b) SDPA_INLINED {
      const Bits quotient = (Bits)quotient_of(a, b == 0 ? 1 : b);
      return b == 0 ? 0 : wants_remainder ? (Bits)a - quotient * (Bits)b : quotient;
    });
  };
  if (step.immediate) {
    return divide([](Integers a, Integers b) SDPA_INLINED {
      const Vector<Real> quotient =
          __builtin_convertvector(a, Vector<Real>) / __builtin_convertvector(b, Vector<Real>);
      const Integers whole = __builtin_convertvector(quotient, Integers);
      return whole + (__builtin_convertvector(whole, Vector<Real>) > quotient);
    });
  }
  divide([](Integers a, Integers b) {
    return elementary::lane_by_lane(a, b, [](auto x, auto y) -> decltype(x) {
      if (y == -1) return -std::make_unsigned_t<decltype(x)>(x);  // The least integer would trap.
      return x / y - (x % y != 0 && (x < 0) != (y < 0));
    });
  });
}

template <class Real>
void compute_on_integers(const Step& step, const Lanes<Real>& lanes) {
  using I = typename Lanes<Real>::Integers;
  using U = typename Lanes<Real>::Bits;
  constexpr unsigned kLastBit = 8 * sizeof(Real) - 1;
  // clang-format off
  switch (step.op) {
    case Op::kAdd: return lanes.template map<U>([](U a, U b) { return a + b; });
    case Op::kSub: return lanes.template map<U>([](U a, U b) { return a - b; });
    case Op::kMul: return lanes.template map<U>([](U a, U b) { return a * b; });
    case Op::kMin: return lanes.template map<I>([](I a, I b) { return a < b ? a : b; });
    case Op::kMax: return lanes.template map<I>([](I a, I b) { return a > b ? a : b; });
    case Op::kAbs: return lanes.template map<I>([](I a) { return a < 0 ? -(U)a : (U)a; });
    case Op::kEq:  return lanes.template map<I>([](I a, I b) { return a == b; });
    case Op::kLt:  return lanes.template map<I>([](I a, I b) { return a < b; });
    case Op::kLe:  return lanes.template map<I>([](I a, I b) { return a <= b; });
    case Op::kAnd: return lanes.template map<U>([](U a, U b) { return a & b; });
    case Op::kOr:  return lanes.template map<U>([](U a, U b) { return a | b; });
    case Op::kXor: return lanes.template map<U>([](U a, U b) { return a ^ b; });
    case Op::kNot: return lanes.template map<U>([](U a) { return ~a; });
    case Op::kShiftLeft:
      return lanes.template map<U>([](U a, U b) { return b > kLastBit ? 0 : a << (b & kLastBit); });
    case Op::kShiftRight:
      return lanes.template map<U>([](U a, U b) { return (I)a >> (I)(b > kLastBit ? kLastBit : b); });
    case Op::kCast:
      return lanes.template map<I>([](I a) { return __builtin_convertvector(a, Vector<Real>); });
    default: return divide_integers(step, lanes);
  }
  // clang-format on
}

// To an integer, or to the precision of a narrower real.
template <class Real>
void cast_reals(Type to, const Lanes<Real>& lanes) {
  using Reals = Vector<Real>;
  using Singles = Pack<float, kLanes<Real> * sizeof(float)>;
  using Words = Pack<uint32_t, sizeof(Singles)>;
  const auto through_singles = [&](auto round) SDPA_INLINED {
    lanes.template map<Reals>([=](Reals a) SDPA_INLINED {
      return __builtin_convertvector(round(__builtin_convertvector(a, Singles)), Reals);
    });
  };
  if (to == Type::kFloat32) return through_singles([](Singles a) { return a; });
  if (to == Type::kFloat16)
    return through_singles(
        [](Singles a) { return half_value<Singles>(half_bits<Singles, Words>(a)); });
  if (to == Type::kBFloat16)
    return through_singles(
        [](Singles a) { return (Singles)(bfloat16_bits<Singles, Words>(a) << 16); });
  lanes.template map<Reals>([](Reals a) {
    constexpr Real kLimit = uint64_t{1} << (8 * sizeof(Real) - 1);
    return __builtin_convertvector(abs(a) < kLimit ? a : 0, typename Lanes<Real>::Integers);
  });
}

template <class Real>
void compute_on_reals(const Step& step, const Lanes<Real>& lanes) {
  using R = Vector<Real>;
  namespace e = elementary;
  const auto map = [&](auto function) SDPA_INLINED { lanes.template map<R>(function); };
  const auto by_lane = [&](auto function) SDPA_INLINED {
    map([=](R a, R b) { return e::lane_by_lane(a, b, function); });
  };
  // clang-format off
  switch (step.op) {
    case Op::kAdd:     return map([](R a, R b) { return a + b; });
    case Op::kSub:     return map([](R a, R b) { return a - b; });
    case Op::kMul:     return map([](R a, R b) { return a * b; });
    case Op::kDiv:     return map([](R a, R b) { return a / b; });
    case Op::kMin:     return map([](R a, R b) { return a == a ? min(a, b) : a; });
    case Op::kMax:     return map([](R a, R b) { return a == a ? max(a, b) : a; });
    case Op::kEq:      return map([](R a, R b) { return a == b; });
    case Op::kLt:      return map([](R a, R b) { return a < b; });
    case Op::kLe:      return map([](R a, R b) { return a <= b; });
    case Op::kPow:     return map([](R a, R b) { return e::pow(a, b); });
    case Op::kFmod:    return by_lane([](Real a, Real b) { return std::fmod(a, b); });
    case Op::kAtan2:   return by_lane([](Real a, Real b) { return std::atan2(a, b); });
    case Op::kAbs:     return map([](R a) { return abs(a); });
    case Op::kFloor:   return map([](R a) { return e::floor(a); });
    case Op::kRound:   return map([](R a) { return e::round(a); });
    case Op::kSqrt:    return map([](R a) { return e::sqrt(a); });
    case Op::kExp:     return map([](R a) { return e::exp(a); });
    case Op::kExp2:    return map([](R a) { return e::exp2(a); });
    case Op::kExpm1:   return map([](R a) { return e::expm1(a); });
    case Op::kLog:     return map([](R a) { return e::log(a); });
    case Op::kLog2:    return map([](R a) { return e::log2(a); });
    case Op::kLog1p:   return map([](R a) { return e::log1p(a); });
    case Op::kTanh:    return map([](R a) { return tanh(a); });
    case Op::kSigmoid: return map([](R a) { return e::sigmoid(a); });
    case Op::kErf:     return map([](R a) { return e::erf(a); });
    case Op::kSin:     return map([](R a) { return e::sine<0>(a); });
    case Op::kCos:     return map([](R a) { return e::sine<1>(a); });
    default:           return cast_reals(Type(step.immediate), lanes);
  }
  // clang-format on
}

}  // namespace sdpa::cpu::SDPA_ISA
