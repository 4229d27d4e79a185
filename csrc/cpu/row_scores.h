// The decode kernels' layout for scores.h: the rows of one head, with their keys as the lanes.
#pragma once

#include "common/sequence.h"
#include "cpu/scores.h"

namespace sdpa::cpu::SDPA_ISA {

template <class RealType>
struct RowScores {
  using Real = RealType;

  Matrix<Real> scores;  // [row][key], counted from the first of `keys`.
  const Sequence& sequence;
  int64_t query_head;
  Range keys;
  FunctionRunner& functions;
  Kept<Real> kept;

  int64_t head() const { return query_head; }
  Grid grid() const { return {sequence.index, query_head, {0, sequence.rows}, keys, false}; }

  template <class Adjust>
  SDPA_INLINE void update(Adjust adjust) const {
    const Matrix<Real> squashed = kept.squashed;
    for (int64_t row = 0; row < sequence.rows; ++row) {
      const int64_t position = row + sequence.diagonal, origin = row * squashed.stride - keys.begin;
      update_row(row, [=](Vector<Real> score, int64_t key) {
        return adjust(score, ScorePlace<Real>{key - position, squashed.data, origin + key});
      });
    }
  }

  template <class Element, class Adjust>
  SDPA_INLINE void update_with(const TensorView& mask, Adjust adjust) const {
    const int64_t stride = mask.column_stride, end = keys.end;
    for (int64_t row = 0; row < sequence.rows; ++row) {
      const Element* biases = mask.at<Element>(sequence.index, query_head, row);
      update_row(row, [=](Vector<Real> score, int64_t key) {
        return adjust(score, load_some<Real>(biases + key * stride, stride, end - key));
      });
    }
  }

  // Also hides the lanes past the last key.
  SDPA_INLINE void hide_outside_window() const {
    for (int64_t row = 0; row < sequence.rows; ++row) {
      const Range seen = sequence.keys_seen_by_any({row, row + 1}).intersect(keys);
      if (seen.size() == round_up(keys.size(), kLanes<Real>)) continue;
      update_row(row, [=](Vector<Real> score, int64_t key) {
        return hide_outside(score, seen.shifted(-key));
      });
    }
  }

 private:
  template <class Adjust>
  SDPA_INLINE void update_row(int64_t row, Adjust adjust) const {
    Real* const line = scores[row];
    for (int64_t lane = 0; lane < keys.size(); lane += kLanes<Real>) {
      store(line + lane, adjust(load(line + lane), keys.begin + lane));
    }
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
