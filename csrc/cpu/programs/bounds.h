// Interval arithmetic on a program's values. It proves that integers fit 32-bit lanes, and that
// most indices are in range, so that their tests fold away.
#pragma once

#include <cmath>

#include "cpu/programs/program.h"

namespace sdpa::cpu {

// An integer lies within its bounds, and so does a real if it is finite. True is -1.
struct Bounds {
  static constexpr double kExact = 0x1p52;  // Up to here, doubles count integers exactly.

  double least = -INFINITY, most = INFINITY;

  double size() const { return std::fmax(-least, most); }
  bool lies_in(double low, double high) const { return low <= least && most <= high; }
  bool is(double number) const { return lies_in(number, number); }
  Bounds hull(Bounds other) const {
    return {std::fmin(least, other.least), std::fmax(most, other.most)};
  }
  // Further out, an integer may have wrapped round.
  Bounds if_exact() const { return lies_in(-kExact, kExact) ? *this : Bounds{}; }
};

constexpr Bounds kEither{-1, 0};  // Of a boolean.

// Of an arithmetic instruction's result.
Bounds integer_bounds(Op op, Bounds a, Bounds b);
Bounds real_bounds(Op op, Bounds a, Bounds b);

Bounds bounds_of(Type type);

// Of a captured tensor's elements. It reads them if they are integers, and at most `budget`.
Bounds bounds_of(const Capture& capture, int64_t budget);

}  // namespace sdpa::cpu
