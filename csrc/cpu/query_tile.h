// A tile of query rows, and the walk of a block of such tiles over the keys they see.
#pragma once

#include "cpu/products.h"
#include "cpu/schedule.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

// Operand is the type in which products take their inputs.
template <class Operand>
struct QueryTile : TilePlace {
  using Real = Accumulator<Operand>;

  QueryTile(const ForwardParams& params, Uses uses) : queries(params.key_dim, uses) {}

  TensorRows rows_in(const TensorView& tensor, const Sequence& sequence, int64_t columns) const {
    return query_rows(tensor, sequence, head, rows, columns);
  }

  // A vector of rows, of a tensor that has one number for each.
  Vector<Real> load_numbers(const TensorView& tensor, const Sequence& sequence,
                            int64_t lane) const {
    const Matrix<Real> numbers = rows_in(tensor, sequence, 1).template as<Real>();
    return load_some<Real>(numbers[lane], numbers.stride, rows.size() - lane);
  }

  void save_numbers(const TensorView& tensor, const Sequence& sequence, const Real* numbers) const {
    std::copy_n(numbers, rows.size(), rows_in(tensor, sequence, 1).template as<Real>().data);
  }

  typename Products<Operand>::Rows queries;
  alignas(kCacheLine) Real row_max[kQueryTile];
  alignas(kCacheLine) Real row_sum[kQueryTile];
};

// Some consecutive tiles.
template <class Tile>
struct TileSpan {
  Tile *first, *last;

  Tile* begin() const { return first; }
  Tile* end() const { return last; }
};

// Assigns the first of `tiles` to the block's rows.
template <class Tile>
TileSpan<Tile> place_tiles(std::vector<Tile>& tiles, const QueryBlock& block,
                           const Sequence& sequence) {
  for (int64_t i = 0; i < block.tiles.size(); ++i) {
    tiles[i].head = block.head_of(block.tiles.begin + i);
    tiles[i].rows = block.rows_of(block.tiles.begin + i, sequence);
  }
  return {tiles.data(), tiles.data() + block.tiles.size()};
}

inline void request_rows(Prefetcher& prefetcher, const QueryBlock& block, const Sequence& sequence,
                         const TensorView& tensor, int64_t columns) {
  for (int64_t tile = block.tiles.end - 1; tile >= block.tiles.begin; --tile) {
    prefetcher.request(
        query_rows(tensor, sequence, block.head_of(tile), block.rows_of(tile, sequence), columns));
  }
}

// Packs each key tile once for a block of query tiles, whose heads share their keys and values.
// The copy costs little beside the block's products, and removes strides, pages and dtypes.
template <class Operand>
class KeyTile {
  using Real = Accumulator<Operand>;

 public:
  KeyTile(const ForwardParams& params, const MaskMap<Real>& map, Uses key_uses, Uses value_uses)
      : keys(smaller(kKeyTile, params.max_keys), params.key_dim, key_uses),
        values(smaller(kKeyTile, params.max_keys), params.value_dim, value_uses),
        params_(params),
        map_(map) {}

  // Calls visit(query tile, patch) for all that the tiles see of the key tiles in `part`, in
  // patches of at most kPatchRows rows.
  template <int64_t kPatchRows, class Tile, class Visit>
  void sweep(TileSpan<Tile> tiles, const Sequence& sequence, Part part, Products<Operand>& products,
             Visit visit) {
    sweep<kPatchRows>(tiles, sequence, part, products, visit, [](Range, int64_t) {});
  }

  // The same, with pack_more(keys, the block's rows) before each key tile's patches.
  template <int64_t kPatchRows, class Tile, class Visit, class PackMore>
  void sweep(TileSpan<Tile> tiles, const Sequence& sequence, Part part, Products<Operand>& products,
             Visit visit, PackMore pack_more) {
    const int64_t head = tiles.first->head;
    Range reach;
    int64_t block_rows = 0;
    for (const Tile& tile : tiles) {
      reach = reach.hull(map_.reach(sequence, tile.head, tile.rows));
      block_rows += tile.rows.size();
    }
    products.prefetcher.pace_for(smaller(block_rows, 2 * kQueryTile) / kPanelRows<Real>);

    // The keys that count, in the first key tile from `key` on that has any.
    const auto next_keys = [&](int64_t key) {
      Range seen;
      for (int64_t index = part.first_from(ceil_div(key, kKeyTile));
           seen.empty() && index * kKeyTile < reach.end; index = part.first_from(index + 1)) {
        for (const Tile& tile : tiles) {
          seen = seen.hull(Patches(tile, reach.tile(index, kKeyTile), sequence, map_).keys());
        }
      }
      return seen;
    };

    for (Range key_tile = next_keys(reach.begin / kKeyTile * kKeyTile); !key_tile.empty();) {
      products.pack(keys, key_rows(params_, sequence, head, key_tile), block_rows);
      products.pack(values, value_rows(params_, sequence, head, key_tile), block_rows);
      pack_more(key_tile, block_rows);
      const Range upcoming = next_keys(key_tile.end);
      request(products.prefetcher, sequence, head, upcoming);
      for (Tile& tile : tiles) {
        for_each_piece<kPatchRows>(tile.rows, [&](Range rows) {
          const TilePlace piece{tile.head, rows, tile.least_cell};
          for (const Patch& patch : Patches(piece, key_tile, sequence, map_)) visit(tile, patch);
        });
      }
      key_tile = upcoming;
    }
  }

  // Asks for the keys and values with which a block is likely to begin.
  void request_first(Prefetcher& prefetcher, const QueryBlock& block, const Sequence& sequence,
                     Part part) const {
    const int64_t first =
        map_.reach(sequence, block.first_head, block.rows_of(block.tiles.begin, sequence)).begin;
    request(prefetcher, sequence, block.first_head,
            Range{first, sequence.keys}.tile(part.first_from(first / kKeyTile), kKeyTile));
  }

  typename Products<Operand>::Keys keys, values;

 private:
  void request(Prefetcher& prefetcher, const Sequence& sequence, int64_t head, Range range) const {
    const auto ask = [&](const TensorRows& run, int64_t) { prefetcher.request(run); };
    value_rows(params_, sequence, head, range).for_each_run(ask);
    key_rows(params_, sequence, head, range).for_each_run(ask);
  }

  const ForwardParams& params_;
  const MaskMap<Real>& map_;
};

}  // namespace sdpa::cpu::SDPA_ISA
