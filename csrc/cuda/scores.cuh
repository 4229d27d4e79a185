// From dot products to logits: scale, softcap and ALiBi.
//
// Backward subtracts forward's row_max from logits that it computes again, and at large values one
// different rounding would overflow exp. So these spell out each rounding, which leaves the
// compiler no multiply-add to fuse in one kernel and not in the other.
#pragma once

#include "cuda/thread.cuh"

namespace sdpa::cuda {

template <class Scores>
CUTE_DEVICE void apply_scale(Scores& scores, const Plan& plan) {
  scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, plan.scale); });
}

// Five instructions. Its error is absolute, about 3e-7, so a logit's error grows with the cap. Up
// to this cap, that is a tenth of what rounding a weight to float16 does.
constexpr float kLargestQuickSoftcap = 128;

CUTE_DEVICE float quick_tanh(float score, float factor) {
  const float power = exp2f(__fmul_rn(score, factor * (2 * kLog2E)));
  return fmaf(-2, __fdividef(1, power + 1), 1);
}

// Scales too. Tells `on_slope(derivative, r, c)` the cap's derivative at each score.
template <class Scores, class OnSlope>
CUTE_DEVICE void apply_softcap(Scores& scores, const Plan& plan, OnSlope on_slope) {
  const float factor = plan.scale_over_softcap;
  if (plan.softcap <= kLargestQuickSoftcap) {
    scores.for_each([&](float& score, int, int) { score = quick_tanh(score, factor); });
  } else {
    scores.for_each([&](float& score, int, int) { score = tanhf(__fmul_rn(score, factor)); });
  }
  scores.for_each([&](float& score, int r, int c) {
    on_slope(1 - score * score, r, c);
    score = __fmul_rn(score, plan.softcap);
  });
}

// A query row: its head, and its place within its sequence.
struct HeadRow {
  int head, row;
};

// `place_of(r)` is the `HeadRow` of the thread's r-th row.
template <class Scores, class PlaceOf>
CUTE_DEVICE void apply_alibi(Scores& scores, const TensorView& slopes, int sequence, float diagonal,
                             PlaceOf place_of, int first_key) {
  CUTE_UNROLL
  for (int r = 0; r < Scores::kOwnRows; ++r) {
    const HeadRow place = place_of(r);
    const float slope = *slopes.at<float>(sequence, place.head);
    const float ahead = place.row - first_key - Scores::column(0);
    CUTE_UNROLL
    for (int c = 0; c < Scores::kOwnColumns; ++c) {
      const float distance = fabsf(ahead - Scores::column_step(c) + diagonal);
      scores.values[r][c] = fmaf(-slope, distance, scores.values[r][c]);
    }
  }
}

}  // namespace sdpa::cuda
