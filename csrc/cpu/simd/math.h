// exp and tanh on vectors, both from one polynomial for 2^f on [-0.5, 0.5].
#pragma once

#include <array>

#include "cpu/simd/vector.h"

namespace sdpa::cpu::SDPA_ISA {

#ifndef SDPA_ISA_SCALES_BY_POWERS_OF_TWO
// e^x = 2^(whole + fraction), with the fraction in [-0.5, 0.5], for x up to the largest exponent.
template <class Reals>
class SplitExponent {
  using Real = LaneOf<Reals>;
  static constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
  static constexpr Real kBias = std::numeric_limits<Real>::max_exponent - 1;
  // Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
  static constexpr Real kRounder = Real{1.5} * (uint64_t{1} << kMantissaBits) + kBias;

 public:
  SDPA_INLINE explicit SplitExponent(Reals x) {
    // A biased exponent of 0 scales to exactly zero. NaN stays.
    x = max(splat(Real(-kBias * kLn2)), x);
    const Reals rounded = x * Real(1 / kLn2) + kRounder;
    fraction = x * Real(1 / kLn2) - (rounded - kRounder);
    power_ = (Reals)((BitsOf<Reals>)rounded << kMantissaBits);
  }

  // value * 2^whole
  SDPA_INLINE Reals scale(Reals value) const { return value * power_; }

  Reals fraction;

 private:
  Reals power_;
};
#endif

// Coefficients of (2^f - 1) / f, lowest power first.
template <class Real>
constexpr auto exp2_coefficients() {
  if constexpr (std::is_same_v<Real, float>) {
    // Minimax: 2^f has a relative error of at most 9.2e-8.
    return std::array{0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f};
  } else {
    std::array<double, 13> taylor{kLn2};
    for (size_t n = 1; n < taylor.size(); ++n) taylor[n] = taylor[n - 1] * kLn2 / (n + 1);
    return taylor;
  }
}

template <class Reals>
SDPA_INLINE Reals exp2_slope(Reals fraction) {
  constexpr auto kCoefficients = exp2_coefficients<LaneOf<Reals>>();
  Reals sum = splat(kCoefficients.back());
  SDPA_UNROLL for (int n = kCoefficients.size() - 2; n >= 0; --n) {
    sum = sum * fraction + kCoefficients[n];
  }
  return sum;
}

// For x <= 0 or NaN. Exactly 1 at 0, and exactly 0 at -inf.
template <class Reals>
SDPA_INLINE Reals exp(Reals x) {
  const SplitExponent<Reals> split(x);
  return split.scale(exp2_slope(split.fraction) * split.fraction + 1);
}

// Built on e^x - 1, which keeps the relative error small near zero.
template <class Reals>
SDPA_INLINE Reals tanh(Reals x) {
  const SplitExponent<Reals> split(-2 * abs(x));
  const Reals power = split.scale(Reals{} + 1);
  const Reals expm1 = power * (exp2_slope(split.fraction) * split.fraction) + (power - 1);
  const Reals size = abs(expm1 / (expm1 + 2));
  return (Reals)((BitsOf<Reals>)size | ((BitsOf<Reals>)x & sign_bits<Reals>()));
}

}  // namespace sdpa::cpu::SDPA_ISA
