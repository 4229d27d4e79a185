#include "cpu/block_map.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace sdpa::cpu {
namespace {

// Waking a thread pays from about this many scores of a mask.
constexpr double kScoresPerThread = 1 << 17;

// With fewer rows, most lanes of a survey would be padding, and it would cost more than it saves.
constexpr int64_t kLeastRowsToSurvey = 16;

std::vector<std::unique_ptr<Interpreter>> surveyors(const Routine& survey, double scores,
                                                    const ThreadPool& pool) {
  std::vector<std::unique_ptr<Interpreter>> all(
      size_t(std::clamp<double>(scores / kScoresPerThread, 1, pool.threads)));
  for (auto& each : all) each = make_interpreter(survey);
  return all;
}

void mark_listed(const BlockList& list, const char* prefix, int64_t batch, int64_t head,
                 int64_t row, BlockState state, uint8_t* states, int64_t columns) {
  if (!list.counts) return;
  const auto refuse = [&](const char* name, const std::string& rule, int64_t got) {
    throw std::runtime_error(std::string("sdpa: ") + prefix + name + " must hold " + rule +
                             ", got " + std::to_string(got));
  };
  const int64_t count = *list.counts.at<int32_t>(batch, head, row);
  if (count < 0 || count > list.width)
    refuse("kv_num_blocks", "counts from 0 to " + std::to_string(list.width), count);
  for (int64_t entry = 0; entry < count; ++entry) {
    const int64_t column =
        list.columns.at<int32_t>(batch, head, row)[entry * list.columns.column_stride];
    if (column < 0) refuse("kv_indices", "indices of at least 0", column);
    if (column < columns) states[column] = state;  // A mask that was cut short lists more.
  }
}

}  // namespace

BlockMap::BlockMap(const ForwardParams& params, const BlockLists& lists, const Program& mask,
                   const Operands& operands, const ThreadPool& pool)
    : sequence_(params, 0), bands_per_head_(ceil_div(params.rows, kCellRows)) {
  fill_table(params, lists);
  // Where a cell can span blocks, the routines must look up each score's block.
  const bool cells_nest = (lists.rows % kCellRows == 0 || lists.rows >= params.rows) &&
                          (lists.keys % kCellKeys == 0 || lists.keys >= params.keys);
  const BlockTable* table = cells_nest ? nullptr : &table_;
  const Extents extents{params.sequences, params.heads, params.rows, params.keys};
  hiding_ = lower(mask, Purpose::kHiding, operands, extents, table);
  if (hiding_.reads_batch || table_.states.strides[0]) batch_ = params.sequences;
  if (hiding_.reads_head || table_.states.strides[1]) heads_ = params.heads;

  bands_.resize(batch_ * heads_ * bands_per_head_);
  int64_t cells = 0;
  for (size_t band = 0; band < bands_.size(); ++band) {
    const Range own = grid_of(band).keys.intersect(listed_keys(grid_of(band))).tiles(kCellKeys);
    bands_[band] = {{own.begin * kCellKeys, own.end * kCellKeys}, own.begin, cells};
    cells += own.size();
  }
  cells_.resize(cells);

  if (params.rows < kLeastRowsToSurvey) {
    for (size_t band = 0; band < bands_.size(); ++band) draw(band, nullptr);
    return;
  }
  const Routine survey = lower(mask, Purpose::kSurvey, operands, extents, table);
  const auto workers = surveyors(survey, double(cells) * kCellRows * kCellKeys, pool);
  share_out(pool, workers.size(), bands_.size(),
            [&](int64_t worker, int64_t band) { draw(band, workers[worker].get()); });
}

void BlockMap::fill_table(const ForwardParams& params, const BlockLists& lists) {
  const TensorView &partial = lists.partial.columns, &full = lists.full.columns;
  const auto varies = [&](int64_t TensorView::* stride) {
    return partial.*stride || full.*stride || lists.partial.counts.*stride ||
           lists.full.counts.*stride;
  };
  const int64_t batch = varies(&TensorView::batch_stride) ? params.sequences : 1;
  const int64_t heads = varies(&TensorView::head_stride) ? params.heads : 1;
  const int64_t rows = ceil_div(params.rows, lists.rows),
                columns = ceil_div(params.keys, lists.keys);
  states_.assign(batch * heads * rows * columns, kHiddenBlock);
  table_ = {{states_.data(),
             Type::kUint8,
             {params.sequences, params.heads, rows, columns},
             {batch > 1 ? heads * rows * columns : 0, heads > 1 ? rows * columns : 0, columns, 1}},
            lists.rows,
            lists.keys};
  for (int64_t at = 0; at < batch * heads * rows; ++at) {
    const int64_t entry = at / rows / heads, head = at / rows % heads;
    uint8_t* states = states_.data() + at * columns;
    mark_listed(lists.partial, "", entry, head, at % rows, kPartialBlock, states, columns);
    mark_listed(lists.full, "full_", entry, head, at % rows, kFullBlock, states, columns);
  }
}

const uint8_t* BlockMap::states_of(int64_t batch, int64_t head, int64_t row_of_blocks) const {
  const std::vector<int64_t>& strides = table_.states.strides;
  return states_.data() + batch * strides[0] + head * strides[1] + row_of_blocks * strides[2];
}

// A band's rows, by the keys in their windows.
Grid BlockMap::grid_of(int64_t band) const {
  const int64_t slab = band / bands_per_head_;
  const Range rows = Range{0, sequence_.rows}.tile(band % bands_per_head_, kCellRows);
  return {slab / heads_, slab % heads_, rows, sequence_.keys_seen_by_any(rows), true};
}

Range BlockMap::listed_keys(const Grid& band) const {
  const Range rows = band.rows.tiles(table_.rows);
  Range hull;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const uint8_t* states = states_of(band.batch, band.head, row);
    Range listed = band.keys.tiles(table_.keys);
    while (!listed.empty() && states[listed.begin] == kHiddenBlock) ++listed.begin;
    while (!listed.empty() && states[listed.end - 1] == kHiddenBlock) --listed.end;
    hull = hull.hull(listed);
  }
  return {hull.begin * table_.keys, hull.end * table_.keys};
}

void BlockMap::draw(int64_t index, Interpreter* surveyor) {
  Band& band = bands_[index];
  Grid grid = grid_of(index);
  const Range own = band.reach.tiles(kCellKeys), rows = grid.rows.tiles(table_.rows);
  const Range all_keys{0, sequence_.keys};
  Cell* const cells = cells_.data() + band.origin;

  // First from the blocks alone. All cells within one block are alike.
  for (int64_t cell = own.begin; cell < own.end;) {
    const Range columns = all_keys.tile(cell, kCellKeys).tiles(table_.keys);
    unsigned found = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const uint8_t* states = states_of(grid.batch, grid.head, row);
      for (int64_t column = columns.begin; column < columns.end; ++column)
        found |= 1 << states[column];
    }
    const int64_t alike = columns.size() == 1 ? columns.end * table_.keys / kCellKeys : 0;
    const int64_t end = std::clamp(alike, cell + 1, own.end);
    std::fill(cells + (cell - own.begin), cells + (end - own.begin),
              found == 1 << kHiddenBlock ? Cell::kHidden
              : found == 1 << kFullBlock ? Cell::kClear
                                         : Cell::kMixed);
    cell = end;
  }

  constexpr int64_t kMostCells = 64;
  for (int64_t first = 0; surveyor && first < own.size(); ++first) {
    int64_t count = 0;
    while (count < smaller(kMostCells, own.size() - first) && cells[first + count] == Cell::kMixed)
      ++count;
    if (count == 0) continue;
    uint8_t findings[kMostCells] = {};
    grid.keys =
        all_keys.intersect(Range{0, count * kCellKeys}.shifted((own.begin + first) * kCellKeys));
    surveyor->survey(grid, kCellKeys, findings);
    for (int64_t i = 0; i < count; ++i) {
      if (findings[i] == kSomeHidden) cells[first + i] = Cell::kHidden;
      if (findings[i] == kSomeShown) cells[first + i] = Cell::kClear;
    }
    first += count - 1;
  }
  band.seen_keys = kCellKeys * (own.size() - std::count(cells, cells + own.size(), Cell::kHidden));
  band.reach = cells_of(band).trim(band.reach, Cell::kClear);
}

void classify_blocks(const Program& mask, const Operands& operands, Extents extents,
                     int64_t block_rows, int64_t block_keys, uint8_t* states,
                     const ThreadPool& pool) {
  const int64_t bands = ceil_div(extents.rows, block_rows),
                columns = ceil_div(extents.keys, block_keys);
  const int64_t items = extents.batch * extents.heads * bands;
  if (items * columns == 0) return;
  const Routine survey = lower(mask, Purpose::kSurvey, operands, extents);
  const auto workers =
      surveyors(survey, double(items) * smaller(block_rows, extents.rows) * extents.keys, pool);
  share_out(pool, workers.size(), items, [&](int64_t worker, int64_t item) {
    const Range rows = Range{0, extents.rows}.tile(item % bands, block_rows);
    uint8_t* findings = states + item * columns;
    std::fill_n(findings, columns, rows.size() < block_rows ? kSomeHidden : 0);
    if (extents.keys % block_keys) findings[columns - 1] = kSomeHidden;
    for (int64_t row = rows.begin; row < rows.end; row += Grid::kMostLanes) {
      const Grid grid{item / bands / extents.heads,
                      item / bands % extents.heads,
                      rows.intersect({row, row + Grid::kMostLanes}),
                      {0, extents.keys},
                      true};
      workers[worker]->survey(grid, block_keys, findings);
    }
    std::transform(findings, findings + columns, findings, [](uint8_t found) {
      return found == kSomeHidden ? kHiddenBlock : found == kSomeShown ? kFullBlock : kPartialBlock;
    });
  });
}

}  // namespace sdpa::cpu
