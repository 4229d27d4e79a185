// A block mask in the kernels' own cells, which are far finer than its blocks. It is drawn once per
// call, and shared by all heads and batch entries that neither the blocks nor the mask tell apart.
#pragma once

#include <vector>

#include "common/sequence.h"
#include "cpu/cells.h"
#include "cpu/programs/interpreter.h"
#include "cpu/threads.h"

namespace sdpa::cpu {

// For each (batch, head, row of blocks), a count and then that many columns. Both are int32.
struct BlockList {
  TensorView counts, columns;
  int64_t width = 0;
};

struct BlockLists {
  BlockList partial, full;
  int64_t rows = 1, keys = 1;  // Of a block.
};

class BlockMap {
 public:
  // Throws std::runtime_error for a bad count or a negative column.
  BlockMap(const ForwardParams& params, const BlockLists& lists, const Program& mask,
           const Operands& operands, const ThreadPool& pool);
  BlockMap(const BlockMap&) = delete;

  // Hides scores in mixed cells.
  const Routine& hiding() const { return hiding_; }

  // The keys from the first to the last that any of the rows may see.
  Range reach(int64_t batch, int64_t head, Range rows) const {
    Range hull;
    for (int64_t row = rows.begin; row < rows.end; row = round_up(row + 1, kCellRows))
      hull = hull.hull(band_of(batch, head, row).reach);
    return hull;
  }

  // How many keys the rows see, at most, when they go in bands.
  int64_t most_keys(int64_t batch, int64_t head, Range rows) const {
    int64_t most = 0;
    for (int64_t row = rows.begin; row < rows.end; row = round_up(row + 1, kCellRows))
      most = larger(most, band_of(batch, head, row).seen_keys);
    return most;
  }

  // Cuts the cells that a row's band does not see off both ends of a range of keys.
  Range trim(int64_t batch, int64_t head, int64_t row, Range keys) const {
    const Band& band = band_of(batch, head, row);
    return cells_of(band).trim(keys.intersect(band.reach), Cell::kClear);
  }

  // Calls visit(keys, cell) for each run of like cells in a row's band.
  template <class Visit>
  void for_each_run(int64_t batch, int64_t head, int64_t row, Range keys, Visit visit) const {
    const Band& band = band_of(batch, head, row);
    const auto cell_at = [&](int64_t key) {
      const bool is_mapped = band.reach.begin <= key && key < band.reach.end;
      return is_mapped ? cells_of(band)[key / kCellKeys] : Cell::kHidden;
    };
    for (int64_t begin = keys.begin, end = begin; begin < keys.end; begin = end) {
      const Cell cell = cell_at(begin);
      while (end < keys.end && cell_at(end) == cell) end = round_up(end + 1, kCellKeys);
      visit(Range{begin, smaller(end, keys.end)}, cell);
    }
  }

 private:
  struct Band {
    Range reach;            // In whole cells.
    int64_t first, origin;  // Cell `first` lies at this place in `cells_`.
    int64_t seen_keys = 0;
  };

  const Band& band_of(int64_t batch, int64_t head, int64_t row) const {
    const int64_t slab = (batch_ > 1 ? batch : 0) * heads_ + (heads_ > 1 ? head : 0);
    return bands_[slab * bands_per_head_ + row / kCellRows];
  }
  CellBand cells_of(const Band& band) const { return {cells_.data() + band.origin, band.first, 1}; }

  void fill_table(const ForwardParams& params, const BlockLists& lists);
  const uint8_t* states_of(int64_t batch, int64_t head, int64_t row_of_blocks) const;
  Grid grid_of(int64_t band) const;
  Range listed_keys(const Grid& band) const;
  void draw(int64_t band, Interpreter* surveyor);

  Sequence sequence_;  // With functions, all are alike.
  std::vector<uint8_t> states_;
  BlockTable table_;
  Routine hiding_;
  int64_t batch_ = 1, heads_ = 1, bands_per_head_ = 0;
  std::vector<Band> bands_;
  std::vector<Cell> cells_;
};

// Writes the BlockState of each block that `mask` is cut into, as a dense table. A block that
// reaches past the last row or key is never full.
void classify_blocks(const Program& mask, const Operands& operands, Extents extents,
                     int64_t block_rows, int64_t block_keys, uint8_t* states,
                     const ThreadPool& pool);

}  // namespace sdpa::cpu
