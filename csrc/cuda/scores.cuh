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

// Scales too. Tells `on_slope(derivative, r, c)` the cap's derivative at each score.
template <class Scores, class OnSlope>
CUTE_DEVICE void apply_softcap(Scores& scores, const Plan& plan, OnSlope on_slope) {
  scores.for_each([&](float& score, int r, int c) {
    const float squashed = tanhf(__fmul_rn(score, plan.scale_over_softcap));
    score = __fmul_rn(squashed, plan.softcap);
    on_slope(1 - squashed * squashed, r, c);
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
