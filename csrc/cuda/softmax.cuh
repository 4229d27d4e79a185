// Online softmax in registers: a row's running maximum, and its sum of exp(logit - maximum).
#pragma once

#include "cuda/thread.cuh"

namespace sdpa::cuda {

// What to subtract from a row's scores. While all are hidden, -inf - -inf would make a NaN.
CUTE_DEVICE float exponent_shift(float row_max) { return row_max == -INFINITY ? 0 : row_max; }

// 1 / row_sum, but zero for a row that saw nothing.
CUTE_DEVICE float inverse_sum(float row_sum) { return row_sum == 0 ? 0 : __fdividef(1, row_sum); }

// exp(logit - row_max)
CUTE_DEVICE float relative_weight(float logit, float row_max) {
  return exp2f((logit - exponent_shift(row_max)) * kLog2E);
}

template <int kOwnRows>
struct OnlineSoftmax {
  float row_max[kOwnRows];
  float row_sum[kOwnRows] = {};  // Of this lane's columns only, until `finish`.

  CUTE_DEVICE OnlineSoftmax() {
    CUTE_UNROLL
    for (int r = 0; r < kOwnRows; ++r) row_max[r] = -INFINITY;
  }

  // Turns scores into weights relative to the new row_max, and calls `shrink(factor of each row)`
  // if earlier results must follow. A logit is a score times `unit`, which is positive. Subtracting
  // comes before scaling: fused, the two would leave the largest of some huge scores with an
  // exponent far from zero.
  template <class Scores, class Shrink>
  CUTE_DEVICE void update(Scores& scores, float unit, Shrink shrink) {
    const float to_log2 = unit * kLog2E;
    float rescale[kOwnRows];
    bool has_risen = false;
    CUTE_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      float new_max = row_max[r];
      CUTE_UNROLL
      for (const float score : scores.values[r]) new_max = fmaxf(new_max, score);
      new_max = max_lanes(new_max);
      has_risen |= new_max > row_max[r];
      rescale[r] = exp2f((row_max[r] - exponent_shift(new_max)) * to_log2);
      row_max[r] = new_max;
      row_sum[r] *= rescale[r];
    }
    // After the first few tiles, a maximum seldom rises.
    if (has_risen) shrink(rescale);
    scores.for_each([&](float& score, int r, int) {
      score = exp2f((score - exponent_shift(row_max[r])) * to_log2);
      row_sum[r] += score;
    });
  }

  // Completes row r's statistics, as logits and with its sink. Returns what normalises its output.
  CUTE_DEVICE float finish(int r, float unit, float sink) {
    const float keys_max = __fmul_rn(row_max[r], unit);
    row_max[r] = fmaxf(keys_max, sink);
    const float rescale = relative_weight(keys_max, row_max[r]);
    row_sum[r] = sum_lanes(row_sum[r]) * rescale + relative_weight(sink, row_max[r]);
    return rescale * inverse_sum(row_sum[r]);
  }
};

}  // namespace sdpa::cuda
