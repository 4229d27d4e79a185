// The tiled kernels' layout for scores.h: a patch, keys by rows. Forward and backward share it, so
// they round every score alike.
#pragma once

#include "cpu/patch.h"
#include "cpu/prefetcher.h"
#include "cpu/scores.h"

namespace sdpa::cpu::SDPA_ISA {

// A patch of the mask, or of its gradient.
inline TensorRows mask_rows(const TensorView& mask, const Sequence& sequence, const Patch& patch) {
  return {mask, sequence.index, patch.head, patch.rows, patch.keys.size(), patch.keys.begin};
}

template <class RealType>
struct PatchScores {
  using Real = RealType;

  Matrix<Real> scores;  // [key][lane], counted from the patch's corner.
  const Patch& patch;
  const Sequence& sequence;
  const MaskMap<Real>& map;
  FunctionRunner& functions;
  Kept<Real> kept = {};

  int64_t head() const { return patch.head; }
  Grid grid() const { return {sequence.index, patch.head, patch.rows, patch.keys, true}; }

  void request_mask(const TensorView& mask, Prefetcher& prefetcher) const {
    if (!mask) return;
    Patch mixed = patch;
    mixed.keys = map.trim(sequence.index, patch.head, patch.rows.begin, patch.keys, Cell::kMixed);
    if (!mixed.keys.empty()) prefetcher.request(mask_rows(mask, sequence, mixed));
  }

  template <class Adjust>
  SDPA_INLINE void update(Adjust adjust) const {
    const Matrix<Real> values = scores, squashed = kept.squashed;
    const int64_t corner = patch.rows.begin + sequence.diagonal - patch.keys.begin;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t lane) {
      const ScorePlace<Real> place{corner + lane - key, squashed.data,
                                   key * squashed.stride + lane};
      store(values[key] + lane, adjust(load(values[key] + lane), place));
    });
  }

  // The map says nothing of the zeros in a mask's tangent.
  template <class Element, class Adjust>
  void update_with(const TensorView& mask, Adjust adjust, bool is_mapped = true) const {
    for (int64_t lane = 0; lane < patch.rows.size(); lane += kLanes<Real>) {
      const int64_t row = patch.rows.begin + lane, rows = patch.rows.end - row;
      const Matrix<Element> biases{mask.at<Element>(sequence.index, patch.head, row),
                                   mask.row_stride};
      const CellBand cells = is_mapped ? map.band(sequence.index, patch.head, row) : kAllMixed;
      if (mask.column_stride != 0) {
        update_by_squares(scores.from(0, lane), biases, mask.column_stride, rows, cells, adjust);
      } else if (cells[0] != Cell::kClear) {
        update_every_key(scores.from(0, lane), load_some<Real>(biases.data, biases.stride, rows),
                         adjust);
      }
    }
  }

  // Touches only the keys that some row does not see.
  void hide_outside_window() const {
    const auto hide = [this](Range keys) {
      const Range rows = patch.rows;
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        const Range seeing = sequence.rows_seeing_any({key, key + 1}).shifted(-rows.begin);
        Real* column = scores[key - patch.keys.begin];
        for (int64_t lane = 0; lane < rows.size(); lane += kLanes<Real>) {
          store(column + lane, hide_outside(load(column + lane), seeing.shifted(-lane)));
        }
      }
    };
    const Range seen_by_all = sequence.keys_seen_by_all(patch.rows).intersect(patch.keys);
    if (seen_by_all.empty()) return hide(patch.keys);
    hide({patch.keys.begin, seen_by_all.begin});
    hide({seen_by_all.end, patch.keys.end});
  }

 private:
  // Both take one vector of rows. The mask lies rows by keys, so its squares must be turned.
  template <class Element, class Adjust>
  SDPA_INLINE void update_by_squares(Matrix<Real> strip, Matrix<Element> biases, int64_t stride,
                                     int64_t rows, CellBand cells, Adjust adjust) const {
    const Range all_keys = patch.keys, columns = all_keys.tiles(kLanes<Real>);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      const Range keys = all_keys.tile(column, kLanes<Real>);
      if (cells[keys.begin / kCellKeys] == Cell::kClear) continue;
      Vector<Real> square[kLanes<Real>];
      load_transposed<Real>(square, biases.from(0, keys.begin * stride), stride, rows, keys.size());
      const Matrix<Real> corner = strip.from(keys.begin - all_keys.begin);
      SDPA_UNROLL for (int key = 0; key < kLanes<Real>; ++key) {
        if (key < keys.size()) store(corner[key], adjust(load(corner[key]), square[key]));
      }
    }
  }

  template <class Adjust>
  SDPA_INLINE void update_every_key(Matrix<Real> strip, Vector<Real> biases, Adjust adjust) const {
    const int64_t keys = patch.keys.size();
    for (int64_t key = 0; key < keys; ++key) store(strip[key], adjust(load(strip[key]), biases));
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
