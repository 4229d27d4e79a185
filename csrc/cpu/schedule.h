// How each pass is cut into work items. Threads take runs of items in order as they fall free,
// so the costliest come first. No result depends on which thread takes which.
//
// A *group* is a run of query heads that share both their key head and their value head. A *family*
// is the shortest run that shares neither with any other head. The two differ only when keys and
// values have different head counts.
#pragma once

#include <optional>
#include <vector>

#include "common/sequence.h"
#include "cpu/threads.h"
#include "cpu/tiling.h"

namespace sdpa::cpu {

// Whether the rows are too few for query tiles, which pad them to whole vectors and transpose them.
inline bool has_few_rows(const ForwardParams& params, int64_t rows) {
  constexpr int64_t kFullVectors = 16, kLongHead = 64;
  if (rows < kFullVectors) return true;
  // Decode's sums across lanes weigh on short heads, and only tiles can multiply bfloat16 in pairs.
  if (params.key_dim < kLongHead || params.query.dtype == Dtype::kBFloat16) return false;
  if (params.for_backward) return rows <= kMaxDecodeRows;  // Backward has more to transpose.
  return kFullVectors < rows && rows < kFullVectors * 3 / 2;
}

// Whether a sequence goes to the decode kernels, and not the tiled ones. The two sum a score in
// different orders, and where scores are huge, that last bit would make backward's
// exp(score - row_max) wildly wrong. So both passes choose alike, and by that sequence alone.
inline bool is_decoded(const ForwardParams& params, const Sequence& sequence, bool is_backward) {
  // Decode's backward writes each gradient once, so only one group may read a key or a value.
  const bool suits_backward = !is_backward || params.key_heads == params.value_heads;
  return params.may_decode && has_few_rows(params, sequence.rows) && !params.dropout.seed &&
         suits_backward;
}
inline bool is_decoded(const ForwardParams& params, const Sequence& sequence) {
  return is_decoded(params, sequence, params.for_backward);
}
inline bool is_decoded(const BackwardParams& params, const Sequence& sequence) {
  return is_decoded(params, sequence, true);
}

// One of `count` shares of a sequence's rows or keys, which are dealt a key tile's worth at a time.
// The deals go back and forth (0, 1, 2, 2, 1, 0, ...): under a causal window, every part of the
// rows then sees equally much of every part of the keys.
struct Part {
  int64_t index = 0, count = 1;

  // Which deal of the sequence is this part's n-th.
  int64_t deal(int64_t n) const { return n * count + (n % 2 ? count - 1 - index : index); }

  // How many of the sequence's first deals are this part's.
  int64_t deals_among(int64_t deals) const { return deals / count + (deal(deals / count) < deals); }

  // This part's first deal, from the given one on.
  int64_t first_from(int64_t first) const { return deal(deals_among(first)); }

  // Which query tile of the sequence is this part's n-th.
  int64_t query_tile(int64_t n) const { return deal(n / kDealt) * kDealt + n % kDealt; }

  int64_t query_tiles(int64_t rows) const {
    const int64_t tiles = ceil_div(rows, kQueryTile), whole = deals_among(tiles / kDealt);
    return whole * kDealt + larger(tiles - deal(whole) * kDealt, 0);
  }

  static constexpr int64_t kDealt = kKeyTile / kQueryTile;
};

// Query tiles of one group that sweep the keys together. A group's tiles are numbered with the head
// varying fastest, so that those of a block see much the same keys.
struct QueryBlock {
  int64_t sequence, first_head, group_heads;
  Range tiles;
  Part part = {};
  double cost = 0;

  int64_t head_of(int64_t tile) const { return first_head + tile % group_heads; }
  Range rows_of(int64_t tile, const Sequence& owner) const {
    return Range{0, owner.rows}.tile(part.query_tile(tile / group_heads), kQueryTile);
  }
};

struct ForwardPlan {
  int64_t workers, block_tiles;
  std::vector<QueryBlock> blocks;
  std::vector<Run> runs;
};

// tile_bytes is the scratch memory of one query tile, which limits the size of a block.
ForwardPlan plan_forward(const ForwardParams& params, int64_t threads, int64_t tile_bytes);

// Sequences and heads that share no gradient with any others: a family, widened along the
// dimensions over which a learned mask is broadcast, or a large captured tensor is shared.
struct BackwardUnit {
  Range sequences, heads;
  double cost;
};

// When there are too few units for the threads, each unit's rows and keys are dealt into parts.
// In round r, row part p meets key part (p + r) % parts. No two items of a round touch the same
// gradient, the order of every sum is fixed, and memory does not grow with the thread count.
struct BackwardPlan {
  int64_t workers, block_tiles, group_heads, family_heads, parts;
  std::vector<BackwardUnit> units;
  bool decodes = false;  // Which kind of sequence it covers.
  std::vector<Run> runs;
  bool fixes_workers = false;  // Whether results depend on which worker takes an item.

  // Calls work(worker, item, upcoming) for every item.
  template <class Work>
  void share_out(const ThreadPool& pool, const Work& work) const {
    if (!fixes_workers) return cpu::share_out(pool, workers, runs, work);
    cpu::share_out(pool, workers, workers, [&](int64_t, int64_t worker) {
      const Part hand{worker, workers};
      for (int64_t n = 0; hand.deal(n) < items(); ++n)
        work(worker, hand.deal(n), hand.deal(n + 1) < items() ? hand.deal(n + 1) : kNoItem);
    });
  }

  // An item is one row part of one unit. Each of its groups has at least one block, perhaps empty.
  int64_t items() const { return units.size() * parts; }
  QueryBlock first_block(const ForwardParams& params, int64_t item) const;
  std::optional<QueryBlock> next_block(const ForwardParams& params, int64_t item,
                                       const QueryBlock& block) const;

  bool begins_family(const QueryBlock& block) const {
    return block.tiles.begin == 0 && block.first_head % family_heads == 0;
  }
};

BackwardPlan plan_backward(const BackwardParams& params, int64_t threads, int64_t tile_bytes);

// The same with one part, and no blocks.
BackwardPlan plan_decode_backward(const BackwardParams& params, int64_t threads);

// From the first to the last key that any head of a decoded sequence sees. A block mask is applied
// to runs of cells, so there it begins on a cell's edge, and no vector of keys spans two runs.
Range decoded_keys(const ForwardParams& params, const Sequence& sequence);

// All rows of one group, against some splits of its keys. The splits decide how sums round, so they
// depend on the sequence alone. Whether one item takes them all, or each is an item, does not.
struct DecodeItem {
  int64_t sequence, first_head;
  Range keys;  // Of all splits.
  int64_t splits;
  Range own;
  int64_t first_part_row;  // Where spread splits leave their states.
  double cost;

  bool is_spread() const { return own.size() < splits; }

  Range keys_of(int64_t split) const {
    const int64_t cells = ceil_div(keys.size(), kCellKeys);
    const Range share{cells * split / splits * kCellKeys, cells * (split + 1) / splits * kCellKeys};
    return keys.intersect(share.shifted(keys.begin));
  }
};

struct DecodePlan {
  int64_t workers, group_heads;
  bool any_split = false;
  int64_t part_rows = 0;
  std::vector<DecodeItem> items = {};
  std::vector<Run> runs = {};
};

DecodePlan plan_decode(const ForwardParams& params, int64_t threads);

}  // namespace sdpa::cpu
