// A coarse map of the mask tensor, drawn once per call and shared by all heads that share the mask.
#pragma once

#include <algorithm>
#include <vector>

#include "common/params.h"
#include "cpu/simd/vector.h"
#include "cpu/threads.h"
#include "cpu/tiling.h"

namespace sdpa::cpu::SDPA_ISA {

// What the mask holds in kCellRows by kCellKeys scores, from least to most work.
enum class Cell : uint8_t {
  kHidden,  // Only false or -inf.
  kFaint,   // Only hugely negative numbers, such as finfo.min. See faint_cells.h.
  kClear,   // Only true or zero.
  kMixed,
};

template <class Real>
class MaskMap {
  static constexpr Real kFaintBias = -8192;  // Takes in -10000 as bfloat16 rounds it.
  static constexpr int64_t kChunkKeys = 1024;
  static constexpr int64_t kElementsPerThread = 1 << 17;

 public:
  MaskMap(const ForwardParams& params, const ThreadPool& pool)
      : mask_(params.mask),
        heads_(mask_.head_stride ? params.heads : 1),
        rows_(mask_.row_stride ? params.rows : 1),
        keys_(params.keys),
        bands_(ceil_div(rows_, kCellRows)),
        cells_per_band_(ceil_div(keys_, kCellKeys)) {
    if (!mask_) return;
    const int64_t slabs = (mask_.batch_stride ? params.sequences : 1) * heads_;
    cells_.resize(slabs * bands_ * cells_per_band_);
    const int64_t workers = smaller(pool.threads, slabs * rows_ * keys_ / kElementsPerThread + 1);
    std::vector<Real> brightest(workers, -kInfinity<Real>);
    share_out(pool, workers, slabs * bands_, [&](int64_t worker, int64_t band) {
      for (int64_t chunk = 0; chunk * kChunkKeys < keys_; ++chunk) {
        const Real faint = with_mask_element<Real>(mask_.dtype, [&](auto element) {
          return draw<decltype(element)>(band, Range{0, keys_}.tile(chunk, kChunkKeys));
        });
        if (faint > brightest[worker]) brightest[worker] = faint;
      }
    });
    brightest_faint_ = *std::max_element(brightest.begin(), brightest.end());
  }

  // The cells, by key, of the band that holds this row.
  const Cell* band(int64_t batch, int64_t head, int64_t row) const {
    const int64_t slab = (mask_.batch_stride ? batch : 0) * heads_ + (mask_.head_stride ? head : 0);
    return &cells_[(slab * bands_ + (mask_.row_stride ? row / kCellRows : 0)) * cells_per_band_];
  }

  // Cuts the cells below `least` off both ends of a range of keys.
  Range trim(int64_t batch, int64_t head, int64_t row, Range keys, Cell least) const {
    if (!mask_ || keys.empty()) return keys;
    const Cell* cells = band(batch, head, row);
    Range kept = keys.tiles(kCellKeys);
    while (!kept.empty() && cells[kept.begin] < least) ++kept.begin;
    while (!kept.empty() && cells[kept.end - 1] < least) --kept.end;
    return keys.intersect({kept.begin * kCellKeys, kept.end * kCellKeys});
  }

  // The largest bias in any faint cell, or -inf without one.
  Real brightest_faint() const { return brightest_faint_; }

 private:
  // Classifies a band's cells over a chunk of keys, and returns their brightest faint bias.
  template <class Element>
  Real draw(int64_t band, Range keys) {
    constexpr int kWidth = kLanes<Real>;
    const int64_t slab = band / bands_, stride = mask_.column_stride;
    const Range rows = Range{0, rows_}.tile(band % bands_, kCellRows);
    const int64_t cell_count = ceil_div(keys.size(), kCellKeys);
    Cell* cells = &cells_[band * cells_per_band_ + keys.begin / kCellKeys];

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
      if (high <= kFaintBias) return high == -kInfinity<Real> ? Cell::kHidden : Cell::kFaint;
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
  int64_t heads_, rows_, keys_, bands_, cells_per_band_;
  std::vector<Cell> cells_;
  Real brightest_faint_ = -kInfinity<Real>;
};

}  // namespace sdpa::cpu::SDPA_ISA
