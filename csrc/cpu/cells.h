// Cells: the rectangles of kCellRows by kCellKeys scores in which masks are mapped.
#pragma once

#include <cstdint>

#include "common/range.h"
#include "cpu/tiling.h"

namespace sdpa::cpu {

// What a mask holds in a cell, from least to most work.
enum class Cell : uint8_t {
  kHidden,  // Only false or -inf.
  kFaint,   // Only hugely negative numbers, such as finfo.min. See faint_cells.h.
  kClear,   // Only true or zero.
  kMixed,
};

// The cells of kCellRows rows, by key / kCellKeys. A map says which of them exist.
struct CellBand {
  const Cell* cells;
  int64_t first, stride;

  Cell operator[](int64_t cell) const { return cells[(cell - first) * stride]; }

  // Cuts the cells below `least` off both ends of a range of keys.
  Range trim(Range keys, Cell least) const {
    Range kept = keys.tiles(kCellKeys);
    while (!kept.empty() && (*this)[kept.begin] < least) ++kept.begin;
    while (!kept.empty() && (*this)[kept.end - 1] < least) --kept.end;
    return keys.intersect({kept.begin * kCellKeys, kept.end * kCellKeys});
  }
};

// Not inline: GCC would make them unique symbols, which objcopy cannot make private.
constexpr Cell kMixedCell = Cell::kMixed;
constexpr CellBand kAllMixed{&kMixedCell, 0, 0};

}  // namespace sdpa::cpu
