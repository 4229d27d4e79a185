#include "cpu/schedule.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>

#include "cpu/functions.h"

namespace sdpa::cpu {
namespace {

// Costs are counted in scores. Loading and storing a row costs about as much as this many.
constexpr double kRowOverhead = 48;
// Reading a key, or writing its gradients, costs about as much as this many.
constexpr double kKeyCost = 6;
// Waking a thread pays from about this many multiply-adds.
constexpr double kWorkPerThread = 400e3;
// With this many items each, the threads finish close together.
constexpr int64_t kItemsPerThread = 4;
// Packing keys is a large share of a smaller block's work, and a negligible one of a larger's.
constexpr int64_t kLeastBlockTiles = 4, kMaxBlockTiles = 8;

// A block's scratch memory gets the L2 cache. Past a small one it streams in from L3, one panel at
// a time, which is cheaper than packing the keys more often.
int64_t block_bytes() {
  constexpr int64_t kLeast = 1 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return larger(l2_bytes, kLeast);
#else
  return kLeast;
#endif
}

int64_t tiles_that_fit(int64_t tile_bytes) {
  return std::clamp(block_bytes() / larger(tile_bytes, 1), kLeastBlockTiles, kMaxBlockTiles);
}

int64_t group_heads(const ForwardParams& params) {
  return std::gcd(params.heads / params.key_heads, params.heads / params.value_heads);
}

int64_t useful_threads(const ForwardParams& params, double scores, int64_t threads) {
  const double work = scores * (params.key_dim + params.value_dim + 1);
  return static_cast<int64_t>(std::clamp<double>(work / kWorkPerThread, 1, threads));
}

const BlockMap* blocks_of(const ForwardParams& params) {
  return params.functions ? params.functions->blocks() : nullptr;
}

// How many keys the rows of any of the heads see, at most.
int64_t seen_keys(const ForwardParams& params, const Sequence& sequence, Range heads, Range rows) {
  const int64_t in_window = sequence.keys_seen_by_any(rows).size();
  const BlockMap* blocks = blocks_of(params);
  int64_t shown = blocks ? 0 : in_window;
  for (int64_t head = heads.begin; blocks && head < heads.end; ++head)
    shown = larger(shown, blocks->most_keys(sequence.index, head, rows));
  return smaller(shown, in_window);
}

double tile_cost(const ForwardParams& params, const Sequence& sequence, int64_t head, Range rows) {
  return rows.size() * (seen_keys(params, sequence, {head, head + 1}, rows) + kRowOverhead);
}

// The sum of cost(first head) over the runs of `step` heads. Only a block mask tells them apart.
template <class Cost>
double over_heads(const ForwardParams& params, Range heads, int64_t step, Cost cost) {
  if (!blocks_of(params)) return heads.size() / step * cost(heads.begin);
  double total = 0;
  for (int64_t head = heads.begin; head < heads.end; head += step) total += cost(head);
  return total;
}

double tiled_cost(const ForwardParams& params, const Sequence& sequence, Range heads) {
  return over_heads(params, heads, 1, [&](int64_t head) {
    double cost = 0;
    for (int64_t tile = 0; tile * kQueryTile < sequence.rows; ++tile)
      cost += tile_cost(params, sequence, head, Range{0, sequence.rows}.tile(tile, kQueryTile));
    return cost;
  });
}

// Each group's rows are folded.
double decode_cost(const ForwardParams& params, const Sequence& sequence, Range heads,
                   int64_t group) {
  const int64_t rows = group * sequence.rows;
  return over_heads(params, heads, group, [&](int64_t head) {
    const int64_t keys = seen_keys(params, sequence, {head, head + group}, {0, sequence.rows});
    return double(keys) * (kKeyCost + rows) + rows * kRowOverhead;
  });
}

Sharing sharing_of(const BackwardParams& params) {
  Sharing sharing = params.functions ? params.functions->sharing() : Sharing{};
  if (const TensorView& mask = params.grad_mask) {
    sharing.sequences |= mask.batch_stride == 0;
    sharing.heads |= mask.head_stride == 0;
    sharing.parts |= mask.row_stride == 0 && mask.column_stride == 0;
  }
  return sharing;
}

template <class Item>
double total_cost(const std::vector<Item>& items) {
  double total = 0;
  for (const Item& item : items) total += item.cost;
  return total;
}

// Costliest first. Items too small to upset the balance keep their order, in which neighbours
// share keys or at least memory pages.
template <class Item>
void order_for_balance(std::vector<Item>& items, int64_t workers) {
  if (workers == 1) return;
  const double negligible = total_cost(items) / workers / 64;
  std::stable_sort(items.begin(), items.end(), [=](const Item& a, const Item& b) {
    return std::max(a.cost, negligible) > std::max(b.cost, negligible);
  });
}

// Neighbouring items are heads of the same tokens, whose rows share memory pages and cache lines.
// One thread does them faster than several. Runs shrink with the work that is left, so the threads
// still finish together. Each of `units` stands for `parts` equal items.
template <class Unit>
std::vector<Run> runs_of(const std::vector<Unit>& units, int64_t workers, int64_t parts = 1) {
  const int64_t items = units.size() * parts;
  if (workers == 1 && items > 0) return {{{0, items}, false}};
  const auto cost_of = [&](int64_t item) { return units[item / parts].cost; };
  std::vector<Run> runs;
  double left = total_cost(units) * parts;
  for (int64_t begin = 0, end = 0; begin < items; begin = end) {
    const double limit = left / workers / kItemsPerThread;
    double cost = cost_of(end++);
    while (end < items && cost + cost_of(end) <= limit) cost += cost_of(end++);
    left -= cost;
    runs.push_back({{begin, end}, cost <= limit});
  }
  return runs;
}

// The time, in scores, that the slowest thread needs for all rounds.
double backward_time(const ForwardParams& params, const std::vector<BackwardUnit>& units,
                     int64_t parts, int64_t threads) {
  std::priority_queue<double, std::vector<double>, std::greater<>> loads(
      std::greater<>{}, std::vector<double>(threads));
  double slowest = 0;
  for (const BackwardUnit& unit : units) {
    const Sequence sequence(params, unit.sequences.begin);
    const int64_t dealt = larger(ceil_div(sequence.rows, kKeyTile), 1);
    const double rows = double(unit.sequences.size()) * unit.heads.size() * sequence.rows;
    // Every round loads and stores its rows anew.
    const double round_cost = (unit.cost + (parts - 1) * rows * kRowOverhead) / parts;
    for (int64_t part = 0; part < smaller(parts, dealt); ++part) {
      const double load = loads.top() + round_cost * Part{part, parts}.deals_among(dealt) / dealt;
      loads.pop();
      loads.push(load);
      slowest = std::max(slowest, load);
    }
  }
  return slowest * parts;
}

int64_t best_part_count(const BackwardParams& params, const std::vector<BackwardUnit>& units,
                        double total_cost, int64_t threads) {
  if (sharing_of(params).parts) return 1;

  constexpr double kWorthwhile = 0.92;
  const int64_t most =
      smaller(threads, ceil_div(smaller(params.max_rows, params.max_keys), kKeyTile));
  int64_t best = 1;
  double best_time = backward_time(params, units, 1, threads);
  for (int64_t parts = 2; parts <= most && total_cost / threads < kWorthwhile * best_time;
       ++parts) {
    const double time = backward_time(params, units, parts, threads);
    if (time >= kWorthwhile * best_time) continue;
    best = parts;
    best_time = time;
  }
  return best;
}

// The units of the decoded sequences, or of the others, and the threads that they can use.
BackwardPlan plan_units(const BackwardParams& params, int64_t threads, bool decodes) {
  BackwardPlan plan{};
  plan.group_heads = group_heads(params);
  plan.family_heads = std::lcm(params.heads / params.key_heads, params.heads / params.value_heads);
  plan.parts = 1;
  plan.decodes = decodes;

  plan.fixes_workers = params.functions && params.functions->has_copied_sums();

  const Sharing sharing = sharing_of(params);
  const int64_t unit_sequences = sharing.sequences ? params.sequences : 1;
  const int64_t unit_heads = sharing.heads ? params.heads : plan.family_heads;
  for (int64_t index = 0; index < params.sequences; index += unit_sequences) {
    const Sequence sequence(params, index);
    if (is_decoded(params, sequence) != decodes) continue;
    // Even the keys that no row sees may have gradients to write.
    const int64_t seen = sequence.keys_seen_by_any({0, sequence.rows}).size();
    const int64_t unseen = params.key_gradients_are_zero ? 0 : sequence.keys - seen;
    double cost = 0;
    for (int64_t first = 0; first < params.heads; first += unit_heads) {
      const Range heads{first, first + unit_heads};
      if (first == 0 || blocks_of(params)) {
        cost = unseen * kKeyCost * unit_heads / plan.group_heads +
               (decodes ? decode_cost(params, sequence, heads, plan.group_heads)
                        : tiled_cost(params, sequence, heads));
      }
      plan.units.push_back({{index, index + unit_sequences}, heads, unit_sequences * cost});
    }
  }
  constexpr double kProductsOverForward = 2.5;
  plan.workers = useful_threads(params, kProductsOverForward * total_cost(plan.units), threads);
  order_for_balance(plan.units, plan.workers);
  return plan;
}

// The block that begins at this tile of a group. A group's blocks are about equal in size.
QueryBlock backward_block(const ForwardParams& params, const BackwardPlan& plan, int64_t sequence,
                          int64_t head, Part part, int64_t tile) {
  const int64_t left = part.query_tiles(Sequence(params, sequence).rows) * plan.group_heads - tile;
  const int64_t size = left ? ceil_div(left, ceil_div(left, plan.block_tiles)) : 0;
  return {sequence, head, plan.group_heads, {tile, tile + size}, part};
}

// Enough for one sequence to keep a large machine busy. Each split leaves a state as large as the
// output, which costs a tenth of the time once there are many rows: they get fewer.
int64_t splits_of(int64_t groups, int64_t rows, int64_t keys) {
  const int64_t items = rows < kRowsAlwaysPacked ? 64 : 16;
  return smaller(ceil_div(items, groups), keys / larger(2 * kKeyTile, 4 * rows));
}

}  // namespace

Range decoded_keys(const ForwardParams& params, const Sequence& sequence) {
  const Range rows{0, sequence.rows}, in_window = sequence.keys_seen_by_any(rows);
  const BlockMap* blocks = blocks_of(params);
  if (!blocks) return in_window;
  Range shown;
  for (int64_t head = 0; head < params.heads; ++head)
    shown = shown.hull(blocks->reach(sequence.index, head, rows));
  return shown.intersect({0, in_window.end});
}

ForwardPlan plan_forward(const ForwardParams& params, int64_t threads, int64_t tile_bytes) {
  const int64_t group = group_heads(params);
  double total_cost = 0;
  for (int64_t index = 0; index < params.sequences; ++index) {
    const Sequence sequence(params, index);
    if (!is_decoded(params, sequence))
      total_cost += tiled_cost(params, sequence, {0, params.heads});
  }
  ForwardPlan plan{useful_threads(params, total_cost, threads), 1, {}, {}};
  const double cost_limit =
      plan.workers == 1 ? INFINITY : total_cost / plan.workers / kItemsPerThread;

  for (int64_t index = 0; index < params.sequences; ++index) {
    const Sequence sequence(params, index);
    const int64_t tiles = ceil_div(sequence.rows, kQueryTile) * group;
    if (tiles == 0 || is_decoded(params, sequence)) continue;
    const int64_t tile_limit = ceil_div(tiles, ceil_div(tiles, tiles_that_fit(tile_bytes)));
    for (int64_t head = 0; head < params.heads; head += group) {
      for (int64_t next = 0; next < tiles;) {
        QueryBlock block{index, head, group, {next, next}};
        for (; next < tiles && block.tiles.size() < tile_limit; block.tiles.end = ++next) {
          const double cost =
              tile_cost(params, sequence, block.head_of(next), block.rows_of(next, sequence));
          if (!block.tiles.empty() && block.cost + cost > cost_limit) break;
          block.cost += cost;
        }
        plan.block_tiles = larger(plan.block_tiles, block.tiles.size());
        plan.blocks.push_back(block);
      }
    }
  }
  plan.workers = smaller(plan.workers, larger(plan.blocks.size(), 1));
  order_for_balance(plan.blocks, plan.workers);
  plan.runs = runs_of(plan.blocks, plan.workers);
  return plan;
}

BackwardPlan plan_backward(const BackwardParams& params, int64_t threads, int64_t tile_bytes) {
  BackwardPlan plan = plan_units(params, threads, false);
  const int64_t group_tiles = ceil_div(params.max_rows, kQueryTile) * plan.group_heads;
  plan.block_tiles = std::clamp<int64_t>(group_tiles, 1, tiles_that_fit(tile_bytes));
  const double cost = total_cost(plan.units);
  plan.parts = best_part_count(params, plan.units, cost, plan.workers);
  plan.workers = smaller(plan.workers, plan.items());
  plan.runs = runs_of(plan.units, plan.workers, plan.parts);
  return plan;
}

BackwardPlan plan_decode_backward(const BackwardParams& params, int64_t threads) {
  BackwardPlan plan = plan_units(params, threads, true);
  plan.workers = smaller(plan.workers, plan.items());
  plan.runs = runs_of(plan.units, plan.workers);
  return plan;
}

QueryBlock BackwardPlan::first_block(const ForwardParams& params, int64_t item) const {
  const BackwardUnit& unit = units[item / parts];
  return backward_block(params, *this, unit.sequences.begin, unit.heads.begin,
                        {item % parts, parts}, 0);
}

std::optional<QueryBlock> BackwardPlan::next_block(const ForwardParams& params, int64_t item,
                                                   const QueryBlock& block) const {
  const BackwardUnit& unit = units[item / parts];
  const auto at = [&](int64_t sequence, int64_t head, int64_t tile) {
    return backward_block(params, *this, sequence, head, block.part, tile);
  };
  const QueryBlock rest = at(block.sequence, block.first_head, block.tiles.end);
  if (!rest.tiles.empty()) return rest;
  if (block.first_head + group_heads < unit.heads.end)
    return at(block.sequence, block.first_head + group_heads, 0);
  if (block.sequence + 1 < unit.sequences.end) return at(block.sequence + 1, unit.heads.begin, 0);
  return std::nullopt;
}

DecodePlan plan_decode(const ForwardParams& params, int64_t threads) {
  const int64_t group = group_heads(params), groups = params.heads / group;
  double total_cost = 0;
  for (int64_t index = 0; index < params.sequences; ++index) {
    const Sequence sequence(params, index);
    if (is_decoded(params, sequence))
      total_cost += decode_cost(params, sequence, {0, params.heads}, group);
  }
  DecodePlan plan{useful_threads(params, total_cost, threads), group};

  plan.items.reserve(params.sequences * groups);
  for (int64_t index = 0; index < params.sequences; ++index) {
    const Sequence sequence(params, index);
    if (sequence.rows == 0 || !is_decoded(params, sequence)) continue;
    const Range keys = decoded_keys(params, sequence);
    const double cost = decode_cost(params, sequence, {0, params.heads}, group) / groups;
    const int64_t rows = group * sequence.rows;
    const int64_t wanted =
        params.num_splits ? params.num_splits : splits_of(groups, rows, keys.size());
    const int64_t splits = larger(smaller(wanted, ceil_div(keys.size(), kCellKeys)), 1);
    const bool spreads =
        splits > 1 && plan.workers > 1 && cost * plan.workers * kItemsPerThread > total_cost;
    plan.any_split |= splits > 1;
    for (int64_t head = 0; head < params.heads; head += group) {
      const int64_t step = spreads ? 1 : splits;
      for (int64_t first = 0; first < splits; first += step) {
        plan.items.push_back({index,
                              head,
                              keys,
                              splits,
                              {first, first + step},
                              plan.part_rows,
                              cost * step / splits});
      }
      if (spreads) plan.part_rows += splits * rows;
    }
  }
  plan.workers = smaller(plan.workers, larger(plan.items.size(), 1));
  plan.runs = runs_of(plan.items, plan.workers);
  return plan;
}

}  // namespace sdpa::cpu
