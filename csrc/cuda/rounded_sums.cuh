// Each row's sum of its weights as they multiply V, that is, rounded to 16 bits.
//
// Divided by any other sum, the output is off by a share of the values' mean. That hides in the
// output's own rounding, but does not cancel in backward's dP - delta, so only training keeps
// these.
#pragma once

#include "cuda/softmax.cuh"

namespace sdpa::cuda {

// Leaves of each weight what rounding takes off it.
template <class Element, class Weights>
CUTE_DEVICE void keep_remainders(Weights& weights) {
  weights.for_each(
      [](float& weight, int, int) { weight -= Element::unpack(Element::pack(weight, 0)).x; });
}

template <class Element, class Weights>
class RoundedSums {
 public:
  CUTE_DEVICE void scale(const float* factors) {
    CUTE_UNROLL
    for (int r = 0; r < Weights::kOwnRows; ++r) sums_[r] *= factors[r];
  }

  CUTE_DEVICE void add(const Weights& weights) {
    CUTE_UNROLL
    for (int r = 0; r < Weights::kOwnRows; ++r) {
      float sum = 0;
      CUTE_UNROLL
      for (int c = 0; c < Weights::kOwnColumns; c += 2) {
        const float* pair = weights.values[r] + c;
        const float2 rounded = Element::unpack(Element::pack(pair[0], pair[1]));
        sum += rounded.x + rounded.y;
      }
      sums_[r] += sum;
    }
  }

  // The factor that makes row r's rounded weights add up to the exact ones, given this lane's sum
  // of those.
  CUTE_DEVICE float correction(int r, float exact_sum) const {
    return sum_lanes(exact_sum) * inverse_sum(sum_lanes(sums_[r]));
  }

 private:
  float sums_[Weights::kOwnRows] = {};  // Of this lane's columns only.
};

}  // namespace sdpa::cuda
