// A tile of query rows, and the walk of a block of such tiles over the keys they see.
//
// The tiled kernels keep scores transposed, keys by rows, so that a row is a vector lane: softmax
// then needs no reduction across lanes, and no head dim needs padding.
#pragma once

#include "cpu/mask_map.h"
#include "cpu/packing.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
struct QueryTile {
  explicit QueryTile(const ForwardParams& params) : queries(params.key_dim, kQueryTile) {}

  void load_queries(const ForwardParams& params, const Sequence& sequence) {
    pack_transposed(queries, query_rows(params.query, sequence, head, rows, params.key_dim),
                    Real(params.scale));
  }

  alignas(kCacheLine) Real row_max[kQueryTile];
  alignas(kCacheLine) Real row_sum[kQueryTile];
  Buffer<Real> queries;  // key_dim x rows, scaled
  int64_t head = 0;
  Range rows;
  Cell least_cell = Cell::kFaint;  // Cells of the mask below this are skipped.
};

// A rectangle of scores computed in one go: all or half of a query tile's rows, by keys of one
// tile.
struct Patch {
  int64_t head;
  Range rows, keys;

  int64_t first_lane() const { return rows.begin % kQueryTile; }
};

// Covers what a query tile sees of a key tile with at most three patches. Along a diagonal its two
// halves see different keys, and giving those to one half alone saves half of the wasted work.
class Patches {
 public:
  template <class Real>
  Patches(const QueryTile<Real>& tile, Range key_tile, const Sequence& sequence,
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

// Some consecutive tiles.
template <class Tile>
struct TileSpan {
  Tile *first, *last;

  Tile* begin() const { return first; }
  Tile* end() const { return last; }
};

// Packs each key tile once for a block of query tiles, whose heads share their keys and values.
// The copy costs little beside the block's products, and removes strides, pages and dtypes.
template <class Real>
class KeyTile {
 public:
  explicit KeyTile(const ForwardParams& params)
      : params_(params),
        keys_(Buffer<Real>::for_column_walks(smaller(kKeyTile, params.max_keys), params.key_dim)),
        values_(
            Buffer<Real>::for_column_walks(smaller(kKeyTile, params.max_keys), params.value_dim)) {}

  // Calls visit(query tile, patch) for all that the block sees of the key tiles numbered
  // `residue` modulo `modulus`.
  template <class Tile, class Visit>
  void sweep(TileSpan<Tile> block, const Sequence& sequence, const MaskMap<Real>& map,
             int64_t residue, int64_t modulus, Visit visit) {
    Range reach;
    for (const Tile& tile : block) reach = reach.hull(sequence.keys_seen_by_any(tile.rows));
    const Range indices = reach.tiles(kKeyTile);
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      if (index % modulus != residue) continue;
      const Range key_tile = reach.tile(index, kKeyTile);
      packed_ = {};
      for (const Tile& tile : block) {
        packed_ = packed_.hull(Patches(tile, key_tile, sequence, map).keys());
      }
      if (packed_.empty()) continue;
      const int64_t head = block.first->head;
      pack_keys(keys_, params_.key, sequence, params_.key_head(head), packed_, params_.key_dim);
      pack_keys(values_, params_.value, sequence, params_.value_head(head), packed_,
                params_.value_dim);
      for (Tile& tile : block) {
        for (const Patch& patch : Patches(tile, key_tile, sequence, map)) visit(tile, patch);
      }
    }
  }

  Matrix<Real> keys(const Patch& patch) const {
    return keys_.from(patch.keys.begin - packed_.begin);
  }
  Matrix<Real> values(const Patch& patch) const {
    return values_.from(patch.keys.begin - packed_.begin);
  }

 private:
  const ForwardParams& params_;
  Buffer<Real> keys_, values_;
  Range packed_;
};

}  // namespace sdpa::cpu::SDPA_ISA
