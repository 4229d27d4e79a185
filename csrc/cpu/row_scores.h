// The decode kernels' layout for scores.h: one row, with its keys as the lanes.
#pragma once

#include "common/sequence.h"
#include "cpu/scores.h"

namespace sdpa::cpu::SDPA_ISA {

template <class RealType>
struct RowScores {
  using Real = RealType;

  Real* scores;
  const Sequence& sequence;
  int64_t query_head, row;
  Range keys;
  Real* cap_slopes = nullptr;  // Like the scores, if backward wants them.

  int64_t head() const { return query_head; }

  template <class Adjust>
  SDPA_INLINE void update(Adjust adjust) const {
    const int64_t position = row + sequence.diagonal, first_key = keys.begin;
    Real* const slopes = cap_slopes;
    update_by_key([=](Vector<Real> score, int64_t key) {
      return adjust(score, ScorePlace<Real>{key - position, slopes, key - first_key});
    });
  }

  template <class Element, class Adjust>
  SDPA_INLINE void update_with(const TensorView& mask, Adjust adjust) const {
    const Element* biases = mask.at<Element>(sequence.index, query_head, row);
    const int64_t stride = mask.column_stride, end = keys.end;
    update_by_key([=](Vector<Real> score, int64_t key) {
      return adjust(score, load_some<Real>(biases + key * stride, stride, end - key));
    });
  }

  // Also hides the lanes past the last key.
  SDPA_INLINE void hide_outside_window() const {
    const Range seen = sequence.keys_seen_by_any({row, row + 1}).intersect(keys);
    if (seen.size() == round_up(keys.size(), kLanes<Real>)) return;
    update_by_key(
        [=](Vector<Real> score, int64_t key) { return hide_outside(score, seen.shifted(-key)); });
  }

 private:
  template <class Adjust>
  SDPA_INLINE void update_by_key(Adjust adjust) const {
    for (int64_t lane = 0; lane < keys.size(); lane += kLanes<Real>) {
      store(scores + lane, adjust(load(scores + lane), keys.begin + lane));
    }
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
