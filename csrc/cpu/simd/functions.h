// The elementary functions that score functions may call, on vectors and over their whole domains.
// They are within a few units in the last place, except for pow, whose error grows with its result.
#pragma once

#include <cmath>

#include "cpu/simd/math.h"

namespace sdpa::cpu::SDPA_ISA::elementary {

template <class Reals>
using IntegersOf = Vector<std::make_signed_t<Unsigned<sizeof(LaneOf<Reals>)>>>;

template <class Reals>
constexpr bool kIsSingle = sizeof(LaneOf<Reals>) == sizeof(float);

template <class Reals>
constexpr int kMantissaBits = std::numeric_limits<LaneOf<Reals>>::digits - 1;

template <class Reals>
constexpr int kExponentBias = std::numeric_limits<LaneOf<Reals>>::max_exponent - 1;

// ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
constexpr double kLn2High = 0.693359375, kLn2Low = -2.12194440054690582767878541823e-4;

template <class Reals>
SDPA_INLINE Reals all_lanes(double number) {
  return splat(LaneOf<Reals>(number));
}

template <class Reals, class Function>
SDPA_INLINE Reals lane_by_lane(Reals a, Reals b, Function function) {
  for (int lane = 0; lane < kLanes<LaneOf<Reals>>; ++lane) a[lane] = function(a[lane], b[lane]);
  return a;
}

template <class Reals>
SDPA_INLINE Reals with_sign_of(Reals size, Reals x) {
  return (Reals)((BitsOf<Reals>)size | ((BitsOf<Reals>)x & sign_bits<Reals>()));
}

// Of coefficient(n) * x^n, for n below kTerms.
template <int kTerms, class Reals, class Coefficient>
SDPA_INLINE Reals series(Reals x, Coefficient coefficient) {
  Reals sum = all_lanes<Reals>(coefficient(kTerms - 1));
  SDPA_UNROLL for (int n = kTerms - 2; n >= 0; --n) sum = sum * x + LaneOf<Reals>(coefficient(n));
  return sum;
}

SDPA_INLINE constexpr double alternating_inverse_factorial(int n, int sign_power) {
  double factorial = 1;
  SDPA_UNROLL for (int factor = 2; factor <= n; ++factor) factorial *= factor;
  return (sign_power % 2 ? -1 : 1) / factorial;
}

// Ties go to even.
template <class Reals>
SDPA_INLINE Reals round(Reals x) {
  const Reals whole = all_lanes<Reals>(uint64_t{1} << kMantissaBits<Reals>);
  return abs(x) < whole ? with_sign_of((abs(x) + whole) - whole, x) : x;
}

template <class Reals>
SDPA_INLINE Reals floor(Reals x) {
  const Reals nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class Reals>
SDPA_INLINE Reals sqrt(Reals x) {
  return lane_by_lane(x, x, [](auto a, auto) { return std::sqrt(a); });
}

// For a size of up to ln(2) / 2.
template <class Reals>
SDPA_INLINE Reals expm1_near_zero(Reals x) {
  const auto coefficient = [](int n) { return alternating_inverse_factorial(n + 2, 0); };
  return x + x * x * series<kIsSingle<Reals> ? 6 : 12>(x, coefficient);
}

// 2^whole * e^rest as power * (1 + excess), with the power in two halves that cannot overflow.
template <class Reals>
struct Power {
  SDPA_INLINE Power(Reals whole, Reals rest) : excess(expm1_near_zero(rest)) {
    const auto exponent = __builtin_convertvector(whole == whole ? whole : 0, IntegersOf<Reals>);
    const auto half = exponent >> 1;
    first = (Reals)((half + kExponentBias<Reals>) << kMantissaBits<Reals>);
    second = (Reals)((exponent - half + kExponentBias<Reals>) << kMantissaBits<Reals>);
  }

  // Beyond this, a power of two is zero or infinite. NaN stays.
  static SDPA_INLINE Reals limited(Reals x, double unit) {
    const Reals most = all_lanes<Reals>(1.5 * kExponentBias<Reals> * unit);
    return min(most, max(-most, x));
  }

  static SDPA_INLINE Power of_e(Reals x) {
    using Real = LaneOf<Reals>;
    x = limited(x, kLn2);
    const Reals whole = round(x * Real(1 / kLn2));
    return {whole, x - whole * Real(kLn2High) - whole * Real(kLn2Low)};
  }

  SDPA_INLINE Reals value() const { return (excess + 1) * first * second; }

  Reals excess, first, second;
};

template <class Reals>
SDPA_INLINE Reals exp(Reals x) {
  return Power<Reals>::of_e(x).value();
}

template <class Reals>
SDPA_INLINE Reals exp2(Reals x) {
  x = Power<Reals>::limited(x, 1);
  return Power<Reals>(round(x), (x - round(x)) * LaneOf<Reals>(kLn2)).value();
}

template <class Reals>
SDPA_INLINE Reals expm1(Reals x) {
  const auto power = Power<Reals>::of_e(x);
  const Reals whole = power.first * power.second;
  return x < 40 ? whole * power.excess + (whole - 1) : power.value();
}

template <class Reals>
SDPA_INLINE Reals sigmoid(Reals x) {
  const Reals small = elementary::exp(-abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

// x = 2^exponent * e^rest, with the second factor between sqrt(1/2) and sqrt(2).
template <class Reals>
struct Logarithm {
  SDPA_INLINE explicit Logarithm(Reals x) : x(x) {
    using Bits = BitsOf<Reals>;
    const Bits lowest = (Bits)all_lanes<Reals>(M_SQRT1_2);
    const auto power = (IntegersOf<Reals>)((Bits)x - lowest) >> kMantissaBits<Reals>;
    exponent = __builtin_convertvector(power, Reals);
    // ln(1 + f) = 2 atanh(s), and 2 s = f - s f.
    const Reals f = (Reals)((Bits)x - ((Bits)power << kMantissaBits<Reals>)) - 1, s = f / (2 + f);
    const Reals tail =
        series<kIsSingle<Reals> ? 4 : 10>(s * s, [](int n) { return 2.0 / (2 * n + 3); });
    rest = f - s * (f - s * s * tail);
  }

  SDPA_INLINE Reals unless_special(Reals logarithm) const {
    const Reals infinity = all_lanes<Reals>(INFINITY);
    return x > 0 ? (x < infinity ? logarithm : x) : x == 0 ? -infinity : all_lanes<Reals>(NAN);
  }

  Reals x, exponent, rest;
};

template <class Reals>
SDPA_INLINE Reals log(Reals x) {
  using Real = LaneOf<Reals>;
  const Logarithm<Reals> parts(x);
  return parts.unless_special(parts.exponent * Real(kLn2High) +
                              (parts.exponent * Real(kLn2Low) + parts.rest));
}

template <class Reals>
SDPA_INLINE Reals log2(Reals x) {
  const Logarithm<Reals> parts(x);
  return parts.unless_special(parts.exponent + parts.rest * LaneOf<Reals>(1 / kLn2));
}

template <class Reals>
SDPA_INLINE Reals log1p(Reals x) {
  const Reals sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log(sum) + (abs(lost) < 1 ? lost : 0);
}

template <class Reals>
SDPA_INLINE Reals pow(Reals base, Reals exponent) {
  const auto exactly = [&] {
    return lane_by_lane(base, exponent, [](auto a, auto b) { return std::pow(a, b); });
  };
  if constexpr (kIsSingle<Reals>) {
    const Reals infinity = all_lanes<Reals>(INFINITY);
    const auto is_usual =
        ((IntegersOf<Reals>)base >= 0) & (base < infinity) & (abs(exponent) < infinity);
    const Reals usual = exponent == 0 ? all_lanes<Reals>(1) : exp2(exponent * log2(base));
    // A lane's result must not depend on its neighbours, which differ between the passes.
    return is_zero(~is_usual) ? usual : is_usual ? usual : exactly();
  }
  return exactly();
}

// sin(x + quarters * pi / 2)
template <int kQuarters, class Reals>
SDPA_INLINE Reals sine(Reals x) {
  const auto exactly = [&] {
    return lane_by_lane(x, x, [](auto a, auto) { return kQuarters ? std::cos(a) : std::sin(a); });
  };
  if constexpr (kIsSingle<Reals>) {
    // Up to here, products with the first two parts of pi / 2 are exact.
    const auto is_near = abs(x) < 8192;
    constexpr float kHigh = 0x1.92p0f, kMiddle = 0x1.fb4p-12f, kLow = M_PI_2 - kHigh - kMiddle;
    const Reals turns = round((is_near ? x : 0) * float(M_2_PI));
    const Reals r = x - turns * kHigh - turns * kMiddle - turns * kLow;
    const auto quarter = __builtin_convertvector(turns, IntegersOf<Reals>) + kQuarters;
    const Reals odd =
        r * series<5>(r * r, [](int n) { return alternating_inverse_factorial(2 * n + 1, n); });
    const Reals even =
        series<6>(r * r, [](int n) { return alternating_inverse_factorial(2 * n, n); });
    const Reals size = (quarter & 1) != 0 ? even : odd, near = (quarter & 2) != 0 ? -size : size;
    return is_zero(~is_near) ? near : is_near ? near : exactly();
  }
  return exactly();
}

template <class Reals>
SDPA_INLINE Reals erf(Reals x) {
  if constexpr (kIsSingle<Reals>) {
    // A least-squares fit of erfc(x) e^(x^2), in powers of 1 / x, between 1 and 4.
    static constexpr double kFit[] = {-0.000927292722, 0.571493639,  -0.0111989933, -0.352543238,
                                      0.35284083,      -0.162880428, 0.0307991574};
    const Reals size = min(all_lanes<Reals>(4), abs(x));
    const Reals near = size * series<11>(size * size, [](int n) {
                         return M_2_SQRTPI * alternating_inverse_factorial(n, n) / (2 * n + 1);
                       });
    const Reals far =
        1 - SDPA_ISA::exp(-size * size) * series<7>(1 / size, [](int n) { return kFit[n]; });
    return with_sign_of(size < 1 ? near : far, x);
  }
  return lane_by_lane(x, x, [](auto a, auto) { return std::erf(a); });
}

}  // namespace sdpa::cpu::SDPA_ISA::elementary
