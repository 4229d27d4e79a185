// From dot products to the scores that enter softmax. Prefill, decode and backward all take their
// steps, and each step's arithmetic, from here.
//
// A step works on a layout of scores, PatchScores or RowScores, which provides:
//
//   Real, scores, sequence, functions, kept, head(), grid()
//   update(f)              scores = f(scores, their ScorePlace), for each vector
//   update_with(mask, f)   scores = f(scores, their biases); it may skip biases of zero
//   hide_outside_window()
#pragma once

#include "common/params.h"
#include "cpu/functions.h"
#include "cpu/simd/math.h"

namespace sdpa::cpu::SDPA_ISA {

// What a derivative keeps of the steps, laid out like the scores.
template <class Real>
struct Kept {
  Matrix<Real> squashed;  // The softcap's tanh.
  Matrix<Real> memo;      // Of the score function: see BackwardRoutines.

  Kept from(int64_t line) const {
    const auto rest = [=](Matrix<Real> all) { return all.data ? all.from(line) : all; };
    return {rest(squashed), rest(memo)};
  }
};

inline bool keeps_memo(const ForwardParams& params) {
  return params.functions && params.functions->keeps_memo();
}

template <class Real>
struct ScorePlace {
  int64_t distance;          // Lane i lies abs(distance + i) from the diagonal.
  Real* squashed = nullptr;  // If a derivative wants the softcap's tanh,
  int64_t offset = 0;        // it goes this far into them.
};

struct Softcap {
  template <class Reals>
  static SDPA_INLINE Reals slope(Reals squashed) {
    return 1 - squashed * squashed;
  }

  template <class Scores, class Real = typename Scores::Real>
  static SDPA_INLINE void apply(const ForwardParams& params, const Scores& scores) {
    const Real cap = params.softcap, inverse_cap = 1 / params.softcap;
    scores.update([=](Vector<Real> score, ScorePlace<Real> place) {
      const Vector<Real> squashed = tanh(score * inverse_cap);
      if (place.squashed) store(place.squashed + place.offset, squashed);
      return cap * squashed;
    });
  }
};

struct Alibi {
  template <class Scores, class Real = typename Scores::Real>
  static SDPA_INLINE void apply(const ForwardParams& params, const Scores& scores) {
    add(params.alibi_slopes, scores);
  }

  template <class Scores, class Real = typename Scores::Real>
  static SDPA_INLINE void add(const TensorView& slopes, const Scores& scores) {
    const Real slope = *slopes.at<Real>(scores.sequence.index, scores.head());
    scores.update([=](Vector<Real> score, ScorePlace<Real> place) {
      return score - slope * distances<Real>(place.distance);
    });
  }

  template <class Real>
  static SDPA_INLINE Vector<Real> distances(int64_t of_first_lane) {
    return abs(lane_numbers<Real>() + Real(of_first_lane));
  }
};

struct ScoreFunction {
  template <class Scores>
  static SDPA_INLINE void apply(const ForwardParams&, const Scores& scores) {
    scores.functions.change(scores.grid(), scores.scores, scores.kept.memo);
  }
};

struct MaskBias {
  // Hides outright where the bias is -inf, whatever the score was.
  template <class Scores, class Real = typename Scores::Real>
  static SDPA_INLINE void apply(const ForwardParams& params, const Scores& scores) {
    with_mask_element<Real>(params.mask.dtype, [&](auto element) {
      scores.template update_with<decltype(element)>(
          params.mask, [](Vector<Real> score, Vector<Real> bias) {
            return bias == -kInfinity<Real> ? bias : score + bias;
          });
    });
  }
};

struct BlockMask {
  template <class Scores>
  static SDPA_INLINE void apply(const ForwardParams&, const Scores& scores) {
    scores.functions.hide(scores.grid(), scores.scores);
  }
};

// The steps that a call takes, in order.
template <class Visit>
SDPA_INLINE void for_each_score_step(const ForwardParams& params, Visit visit) {
  if (params.softcap != 0) visit(Softcap{});
  if (params.alibi_slopes) visit(Alibi{});
  if (params.functions && params.functions->changes_scores()) visit(ScoreFunction{});
  if (params.mask) visit(MaskBias{});
  if (params.functions && params.functions->blocks()) visit(BlockMask{});
}

inline bool has_score_steps(const ForwardParams& params) {
  bool any = false;
  for_each_score_step(params, [&](auto) { any = true; });
  return any;
}

template <class Scores>
SDPA_INLINE void adjust_scores(const ForwardParams& params, const Scores& scores) {
  for_each_score_step(params, [&](auto step) SDPA_INLINED { step.apply(params, scores); });
  scores.hide_outside_window();
  if (params.functions) scores.functions.look_for_faults(scores.grid(), scores.scores);
}

template <class Reals>
SDPA_INLINE Reals hide_outside(Reals scores, Range lanes) {
  using Real = LaneOf<Reals>;
  const Reals lane = lane_numbers<Real>(), hidden = splat(-kInfinity<Real>);
  return lane < Real(lanes.begin) ? hidden : lane < Real(lanes.end) ? scores : hidden;
}

}  // namespace sdpa::cpu::SDPA_ISA
