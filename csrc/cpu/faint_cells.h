// When the cells of a mask that hold only finfo.min and the like may be skipped.
//
// Such a bias is a number, not "hidden": it loses only to a key with a better score. A weight is
// exactly zero if bias + |score| falls far enough below the row's maximum, and a score is at most
// the query's 1-norm times the keys' largest element.
#pragma once

#include "cpu/query_tile.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class FaintCells {
  // exp of this is zero, denormals included.
  static constexpr Real kVanishing = std::is_same_v<Real, float> ? -110 : -750;

 public:
  FaintCells(const ForwardParams& params, const MaskMap<Real>& map) : params_(params), map_(map) {}

  // Whether they all have zero weight, given a row_max no larger than the tile's final one.
  template <class Operand>
  bool vanish(const QueryTile<Operand>& tile, const Sequence& sequence) {
    if (map_.brightest_faint() == -kInfinity<Real>) return true;
    const Real largest_key = largest_key_element(sequence, params_.key_head(tile.head));
    Real ceiling = map_.brightest_faint();
    if (params_.alibi_slopes) {
      const Real slope = *params_.alibi_slopes.at<Real>(sequence.index, tile.head);
      const int64_t distance = sequence.rows + sequence.keys + std::abs(sequence.diagonal);
      if (!(slope >= 0)) ceiling -= 2 * slope * distance;
    }
    for (int64_t lane = 0; lane < tile.rows.size(); lane += kLanes<Real>) {
      Vector<Real> norm{};
      for (int64_t d = 0; d < params_.key_dim; ++d) norm += abs(tile.queries.column(d, lane));
      // Doubled, to cover rounding.
      const Vector<Real> gap = (2 * largest_key * norm + ceiling) - load(tile.row_max + lane);
      for (int i = 0; i < smaller(kLanes<Real>, tile.rows.size() - lane); ++i) {
        if (!(gap[i] < kVanishing)) return false;
      }
    }
    return true;
  }

 private:
  // Infinite if one is NaN. Remembered, since a worker's tiles mostly share a head.
  Real largest_key_element(const Sequence& sequence, int64_t key_head) {
    if (sequence.index == known_sequence_ && key_head == known_head_) return known_largest_;
    Vector<Real> largest{};
    const int64_t dim = params_.key_dim, stride = params_.key.column_stride;
    const Range keys = sequence.keys_seen_by_any({0, sequence.rows});
    const auto take_in = [&](auto element) {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        const auto* row = params_.key.at<decltype(element)>(sequence.key_batch, key_head, key);
        const TensorView& scales = params_.key_scales;
        const Real scale = scales ? *scales.at<float>(sequence.key_batch, key_head, key) : 1;
        for (int64_t d = 0; d < dim; d += kLanes<Real>) {
          const Vector<Real> size = abs(scale * load_some<Real>(row + d * stride, stride, dim - d));
          largest = max(min(size, splat(kInfinity<Real>)), largest);
        }
      }
    };
    params_.key_scales ? with_byte(params_.key.dtype, take_in)
                       : with_element<Real>(params_.key.dtype, take_in);
    known_sequence_ = sequence.index;
    known_head_ = key_head;
    return known_largest_ = max_lane(largest);
  }

  const ForwardParams& params_;
  const MaskMap<Real>& map_;
  int64_t known_sequence_ = -1, known_head_ = -1;
  Real known_largest_ = 0;
};

}  // namespace sdpa::cpu::SDPA_ISA
