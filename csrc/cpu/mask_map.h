// A coarse map of the mask tensor, drawn once per call and shared by all heads that share the mask.
// It covers only what the window reaches, and has a single cell along a broadcast dimension.
// It answers for the block mask too, which has a map of its own.
#pragma once

#include <algorithm>
#include <vector>

#include "common/sequence.h"
#include "cpu/functions.h"
#include "cpu/simd/vector.h"
#include "cpu/threads.h"
#include "cpu/tiling.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class MaskMap {
  static constexpr Real kFaintBias = -8192;  // Takes in -10000 as bfloat16 rounds it.
  static constexpr int64_t kChunkKeys = 1024;
  static constexpr int64_t kElementsPerThread = 1 << 17;

 public:
  MaskMap(const ForwardParams& params, const ThreadPool& pool)
      : mask_(params.mask), blocks_(params.functions ? params.functions->blocks() : nullptr) {
    if (!mask_) return;
    // No bound is known on what a function makes of a score.
    if (params.functions && params.functions->changes_scores()) faint_bias_ = -kInfinity<Real>;
    sequence_ = Sequence(params, 0);  // With a mask, all are alike.
    heads_ = mask_.head_stride ? params.heads : 1;
    rows_ = mask_.row_stride ? params.rows : 1;
    bands_ = ceil_div(rows_, kCellRows);
    for (int64_t row = 0; row < rows_; row += kQueryTile) {
      cells_per_band_ = larger(cells_per_band_, cells_in_reach(row).size());
    }
    const int64_t slabs = (mask_.batch_stride ? params.sequences : 1) * heads_;
    cells_.resize(slabs * bands_ * cells_per_band_);

    const int64_t elements = slabs * rows_ * cells_per_band_ * kCellKeys;
    const int64_t workers = smaller(pool.threads, elements / kElementsPerThread + 1);
    std::vector<Real> brightest(workers, -kInfinity<Real>);
    share_out(pool, workers, slabs * bands_, [&](int64_t worker, int64_t band) {
      const Real faint = draw_band(band);
      if (faint > brightest[worker]) brightest[worker] = faint;
    });
    brightest_faint_ = *std::max_element(brightest.begin(), brightest.end());
  }

  bool may_hide() const { return mask_ || blocks_; }

  // Narrows the keys in the rows' windows to those that a block mask may show.
  Range reach(const Sequence& sequence, int64_t head, Range rows) const {
    const Range keys = sequence.keys_seen_by_any(rows);
    return blocks_ ? keys.intersect(blocks_->reach(sequence.index, head, rows)) : keys;
  }

  // The mask tensor's band that holds this row. Only the cells that its query tile reaches exist.
  SDPA_INLINE CellBand band(int64_t batch, int64_t head, int64_t row) const {
    const int64_t slab = (mask_.batch_stride ? batch : 0) * heads_ + (mask_.head_stride ? head : 0);
    if (!mask_.row_stride) row = 0;
    return {cells_.data() + (slab * bands_ + row / kCellRows) * cells_per_band_, first_cell(row),
            mask_.column_stride != 0};
  }

  // Cuts the cells below `least` off both ends of a range of keys.
  Range trim(int64_t batch, int64_t head, int64_t row, Range keys, Cell least) const {
    if (blocks_ && !keys.empty()) keys = blocks_->trim(batch, head, row, keys);
    return !mask_ || keys.empty() ? keys : band(batch, head, row).trim(keys, least);
  }

  // The largest bias in any faint cell, or -inf without one.
  Real brightest_faint() const { return brightest_faint_; }

 private:
  // Both halves of a query tile get its whole reach, since a patch may give one the other's keys.
  SDPA_INLINE int64_t first_cell(int64_t row) const {
    return larger((row & -kQueryTile) + sequence_.diagonal - sequence_.left, 0) / kCellKeys;
  }

  Range cells_in_reach(int64_t row) const {
    if (!mask_.column_stride) return {0, 1};
    const Range all_rows{0, sequence_.rows};
    const Range rows = mask_.row_stride ? all_rows.tile(row / kQueryTile, kQueryTile) : all_rows;
    return sequence_.keys_seen_by_any(rows).tiles(kCellKeys);
  }

  // Classifies a band's cells, and returns their brightest faint bias.
  Real draw_band(int64_t band) {
    const int64_t slab = band / bands_, all_keys = mask_.column_stride ? sequence_.keys : 1;
    const Range rows = Range{0, rows_}.tile(band % bands_, kCellRows);
    const Range reach = cells_in_reach(rows.begin);
    const int64_t end = smaller(reach.end * kCellKeys, all_keys);
    Cell* cells = cells_.data() + band * cells_per_band_;
    Real brightest = -kInfinity<Real>;
    for (int64_t key = reach.begin * kCellKeys; key < end; key += kChunkKeys) {
      const Real faint = with_mask_element<Real>(mask_.dtype, [&](auto element) {
        return draw<decltype(element)>(cells + (key / kCellKeys - reach.begin), slab, rows,
                                       {key, smaller(key + kChunkKeys, end)});
      });
      brightest = max(faint, brightest);
    }
    return brightest;
  }

  // The same for a chunk of its keys.
  template <class Element>
  Real draw(Cell* cells, int64_t slab, Range rows, Range keys) const {
    constexpr int kWidth = kLanes<Real>;
    const int64_t stride = mask_.column_stride, cell_count = ceil_div(keys.size(), kCellKeys);

    // Extremes by cell and lane. Reading row after row keeps the mask a stream.
    Vector<Real> lowest[kChunkKeys / kCellKeys], highest[kChunkKeys / kCellKeys];
    std::fill_n(lowest, cell_count, splat(kInfinity<Real>));
    std::fill_n(highest, cell_count, splat(-kInfinity<Real>));
    const auto take_in = [&](int64_t cell, Vector<Real> bias) {
      lowest[cell] = min(bias, lowest[cell]);
      highest[cell] = max(min(bias, splat(kInfinity<Real>)), highest[cell]);  // NaN counts as +inf.
    };
    const auto classify = [&](int64_t cell) {
      const Real high = max_lane(highest[cell]);
      if (high <= faint_bias_) return high == -kInfinity<Real> ? Cell::kHidden : Cell::kFaint;
      return high == 0 && min_lane(lowest[cell]) == 0 ? Cell::kClear : Cell::kMixed;
    };

    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Element* biases = mask_.at<Element>(slab / heads_, slab % heads_, row);
      int64_t key = keys.begin;
      for (; key + kWidth <= keys.end; key += kWidth) {
        const uint64_t offset = key - keys.begin;
        take_in(offset / kCellKeys, load_some<Real>(biases + key * stride, stride, kWidth));
      }
      if (key < keys.end) {
        const Vector<Real> tail = load_some<Real>(biases + key * stride, stride, keys.end - key);
        take_in(cell_count - 1,
                lane_numbers<Real>() < Real(keys.end - key) ? tail : splat(tail[0]));
      }
      if (row > rows.begin) continue;
      // A learned bias shows in its first row, and the rest need not be read.
      int64_t mixed = 0;
      while (mixed < cell_count && classify(mixed) == Cell::kMixed) ++mixed;
      if (mixed == cell_count) break;
    }

    Real brightest = -kInfinity<Real>;
    for (int64_t cell = 0; cell < cell_count; ++cell) {
      cells[cell] = classify(cell);
      if (cells[cell] == Cell::kFaint) brightest = max(max_lane(highest[cell]), brightest);
    }
    return brightest;
  }

  const TensorView& mask_;
  const BlockMap* blocks_;
  Real faint_bias_ = kFaintBias;
  Sequence sequence_;
  int64_t heads_ = 0, rows_ = 0, bands_ = 0, cells_per_band_ = 0;
  std::vector<Cell> cells_;
  Real brightest_faint_ = -kInfinity<Real>;
};

}  // namespace sdpa::cpu::SDPA_ISA
