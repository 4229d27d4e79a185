// From dot products to the scores that enter softmax: softcap, ALiBi, mask and window, in that
// order. Forward and backward share this code, so they round every score alike.
#pragma once

#include "cpu/patch.h"
#include "cpu/prefetcher.h"
#include "cpu/simd/math.h"

namespace sdpa::cpu::SDPA_ISA {

// Hides outright where the bias is -inf, whatever the score was.
template <class Reals>
SDPA_INLINE Reals add_bias(Reals scores, Reals bias) {
  return bias == -kInfinity<LaneOf<Reals>> ? bias : scores + bias;
}

// Lane i lies first_distance + i from the diagonal.
template <class Real>
SDPA_INLINE Vector<Real> add_alibi(Vector<Real> scores, Real slope, int64_t first_distance) {
  return scores - slope * abs(lane_numbers<Real>() + Real(first_distance));
}

template <class Reals>
SDPA_INLINE Reals hide_outside(Reals scores, Range lanes) {
  using Real = LaneOf<Reals>;
  const Reals lane = lane_numbers<Real>(), hidden = splat(-kInfinity<Real>);
  return lane < Real(lanes.begin) ? hidden : lane < Real(lanes.end) ? scores : hidden;
}

// A patch of the mask, or of its gradient.
inline TensorRows mask_rows(const TensorView& mask, const Sequence& sequence, const Patch& patch) {
  return {mask, sequence.index, patch.head, patch.rows, patch.keys.size(), patch.keys.begin};
}

template <class Real>
class ScoreAdjuster {
 public:
  ScoreAdjuster(const ForwardParams& params, const MaskMap<Real>& map)
      : params_(params), map_(map) {}

  void request_mask(Prefetcher& prefetcher, Patch patch, const Sequence& sequence) const {
    if (!params_.mask) return;
    patch.keys = map_.trim(sequence.index, patch.head, patch.rows.begin, patch.keys, Cell::kMixed);
    if (!patch.keys.empty()) prefetcher.request(mask_rows(params_.mask, sequence, patch));
  }

  // Updates scores[key][lane], counted from the patch's corner. Also stores the softcap's
  // derivative, if given room for it.
  void adjust(Matrix<Real> scores, const Patch& patch, const Sequence& sequence,
              Matrix<Real> cap_slopes = {}) const {
    if (params_.softcap != 0) apply_softcap(scores, patch, cap_slopes);
    if (params_.alibi_slopes) apply_alibi(scores, patch, sequence);
    if (params_.mask) {
      with_mask_element<Real>(params_.mask.dtype, [&](auto element) {
        apply_mask<decltype(element)>(scores, patch, sequence);
      });
    }
    apply_window(scores, patch, sequence);
  }

 private:
  void apply_softcap(Matrix<Real> scores, const Patch& patch, Matrix<Real> cap_slopes) const {
    const Real cap = params_.softcap, inverse_cap = 1 / params_.softcap;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t lane) {
      const Vector<Real> squashed = tanh(load(scores[key] + lane) * inverse_cap);
      store(scores[key] + lane, cap * squashed);
      if (cap_slopes.data) store(cap_slopes[key] + lane, 1 - squashed * squashed);
    });
  }

  void apply_alibi(Matrix<Real> scores, const Patch& patch, const Sequence& sequence) const {
    const Real slope = *params_.alibi_slopes.at<Real>(sequence.index, patch.head);
    const int64_t corner = patch.rows.begin + sequence.diagonal - patch.keys.begin;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t lane) {
      store(scores[key] + lane, add_alibi(load(scores[key] + lane), slope, corner + lane - key));
    });
  }

  template <class Element>
  void apply_mask(Matrix<Real> scores, const Patch& patch, const Sequence& sequence) const {
    const TensorView& mask = params_.mask;
    const Matrix<Element> biases{mask.at<Element>(sequence.index, patch.head), mask.row_stride};
    const int64_t stride = mask.column_stride;
    for_each_square<Real>(patch, [&](Range rows, Range keys) {
      const Cell* cells = map_.band(sequence.index, patch.head, rows.begin);
      if (cells[keys.begin / kCellKeys] == Cell::kClear) return;
      Vector<Real> square[kLanes<Real>];
      load_transposed<Real>(square, biases.from(rows.begin, keys.begin * stride), stride,
                            rows.size(), keys.size());
      const auto corner = scores.from(keys.begin - patch.keys.begin, rows.begin - patch.rows.begin);
      SDPA_UNROLL for (int key = 0; key < kLanes<Real>; ++key) {
        if (key < keys.size()) store(corner[key], add_bias(load(corner[key]), square[key]));
      }
    });
  }

  // Touches only the keys that some row does not see.
  static void apply_window(Matrix<Real> scores, const Patch& patch, const Sequence& sequence) {
    const auto hide = [&](Range keys) {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        const Range seeing = sequence.rows_seeing_any({key, key + 1}).shifted(-patch.rows.begin);
        Real* column = scores[key - patch.keys.begin];
        for (int64_t lane = 0; lane < patch.rows.size(); lane += kLanes<Real>) {
          store(column + lane, hide_outside(load(column + lane), seeing.shifted(-lane)));
        }
      }
    };
    const Range plain = sequence.keys_seen_by_all(patch.rows).intersect(patch.keys);
    if (plain.empty()) return hide(patch.keys);
    hide({patch.keys.begin, plain.begin});
    hide({plain.end, patch.keys.end});
  }

  const ForwardParams& params_;
  const MaskMap<Real>& map_;
};

}  // namespace sdpa::cpu::SDPA_ISA
