// Patches: the rectangles of scores that the tiled kernels compute in one go.
//
// Scores are kept transposed, keys by rows, so that a row is a vector lane: softmax then needs no
// reduction across lanes, and no head dim needs padding.
#pragma once

#include "common/sequence.h"
#include "cpu/mask_map.h"

namespace sdpa::cpu::SDPA_ISA {

// Some of a query tile's rows, by some keys of one key tile.
struct Patch {
  int64_t head;
  Range rows, keys;

  int64_t first_lane() const { return rows.begin % kQueryTile; }
};

// Calls visit(piece) for each kSize of the range.
template <int64_t kSize, class Visit>
SDPA_INLINE void for_each_piece(Range range, Visit visit) {
  for (int64_t first = range.begin; first < range.end; first += kSize) {
    visit(Range{first, smaller(first + kSize, range.end)});
  }
}

// Calls visit(key, lane), counted from the patch's corner, for each vector of a patch.
template <class Real, class Visit>
SDPA_INLINE void for_each_vector(const Patch& patch, Visit visit) {
  const int64_t keys = patch.keys.size(), rows = patch.rows.size();
  for (int64_t key = 0; key < keys; ++key) {
    for (int64_t lane = 0; lane < rows; lane += kLanes<Real>) visit(key, lane);
  }
}

// Calls visit(rows, keys) for each square of at most kLanes a side. None crosses a cell's edge.
template <class Real, class Visit>
SDPA_INLINE void for_each_square(const Patch& patch, Visit visit) {
  const Range bands = patch.rows.tiles(kLanes<Real>), columns = patch.keys.tiles(kLanes<Real>);
  for (int64_t band = bands.begin; band < bands.end; ++band) {
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      visit(patch.rows.tile(band, kLanes<Real>), patch.keys.tile(column, kLanes<Real>));
    }
  }
}

// Where a query tile lies, and which cells of the mask it may skip: those below `least_cell`.
struct TilePlace {
  int64_t head = 0;
  Range rows;
  Cell least_cell = Cell::kFaint;
};

// Covers what a query tile sees of a key tile with at most three patches. Along a diagonal its two
// halves see different keys, and giving those to one half alone saves half of the wasted work.
class Patches {
 public:
  template <class Real>
  Patches(const TilePlace& tile, Range key_tile, const Sequence& sequence,
          const MaskMap<Real>& map) {
    const auto seen_by = [&](Range rows) {
      const Range keys = sequence.keys_seen_by_any(rows).intersect(key_tile);
      return Patch{tile.head, rows,
                   map.trim(sequence.index, tile.head, rows.begin, keys, tile.least_cell)};
    };
    const int64_t middle = smaller(tile.rows.begin + kCellRows, tile.rows.end);
    const Patch upper = seen_by({tile.rows.begin, middle}),
                lower = seen_by({middle, tile.rows.end});
    Range both = upper.keys.intersect(lower.keys);
    keys_ = upper.keys.hull(lower.keys);
    if (both.empty()) {
      add(upper);
      add(lower);
      return;
    }
    if (both.begin - keys_.begin < kCellKeys) both.begin = keys_.begin;
    if (keys_.end - both.end < kCellKeys) both.end = keys_.end;
    const Range first_rows = upper.keys.begin == keys_.begin ? upper.rows : lower.rows;
    const Range last_rows = upper.keys.end == keys_.end ? upper.rows : lower.rows;
    add({tile.head, first_rows, {keys_.begin, both.begin}});
    add({tile.head, tile.rows, both});
    add({tile.head, last_rows, {both.end, keys_.end}});
  }

  Range keys() const { return keys_; }
  const Patch* begin() const { return patches_; }
  const Patch* end() const { return patches_ + count_; }

 private:
  void add(const Patch& patch) {
    if (!patch.keys.empty()) patches_[count_++] = patch;
  }

  Patch patches_[3];
  int count_ = 0;
  Range keys_;
};

}  // namespace sdpa::cpu::SDPA_ISA
