// The rows of a group of heads folded into one matrix, and their walk over the keys that they
// share. Both decode kernels build on it, so they round every score alike.
#pragma once

#include <optional>

#include "cpu/keys_in_place.h"
#include "cpu/mask_map.h"
#include "cpu/packed_keys.h"
#include "cpu/row_scores.h"

namespace sdpa::cpu::SDPA_ISA {

// Row r of the group's head h is number h * sequence.rows + r.
template <class Real>
class RowGroup {
  static_assert(kMaxDecodeRows <= kCellRows, "one band of the mask's map must cover all rows");

 public:
  RowGroup(const ForwardParams& params, const MaskMap<Real>& map, int64_t heads, Uses key_uses,
           Uses value_uses)
      : functions(params.functions),
        params_(params),
        map_(map),
        heads_(heads),
        has_steps_(has_score_steps(params)) {
    if (!packs(most_rows())) return;
    packed_keys_.emplace(most_keys(), params.key_dim, key_uses);
    packed_values_.emplace(most_keys(), params.value_dim, value_uses);
  }

  // The sizes of the matrices that the products read and write.
  int64_t most_rows() const { return heads_ * smaller(params_.max_rows, kMaxDecodeRows); }
  int64_t capacity() const { return round_up(most_rows(), kDecodeRowTile<Real>); }
  int64_t most_keys() const {
    const int64_t step =
        packs(most_rows()) || streams(heads_) ? kKeyTile : step_in_place(most_rows());
    return smaller(step, round_up(params_.max_keys + 1, kLeastDecodeStep));
  }

  void select(int64_t index, int64_t head) {
    sequence = Sequence(params_, index);
    first_head = head;
    rows = heads_ * sequence.rows;
    grain = short_step(rows);
    seen_by_all_ = sequence.keys_seen_by_all({0, sequence.rows});
  }

  bool is_packed() const { return packs(rows); }

  // Calls visit(first folded row, that head's rows of the tensor) for each head.
  template <class Visit>
  SDPA_INLINE void for_each_head(const TensorView& tensor, int64_t columns, Visit visit) const {
    for (int64_t head = 0; head < heads_; ++head) {
      visit(head * sequence.rows,
            query_rows(tensor, sequence, first_head + head, {0, sequence.rows}, columns));
    }
  }

  // Calls visit(folded row, head, row) for each row.
  template <class Visit>
  SDPA_INLINE void for_each_row(Visit visit) const {
    for (int64_t head = first_head, folded = 0; folded < rows; ++head) {
      for (int64_t row = 0; row < sequence.rows; ++row, ++folded) visit(folded, head, row);
    }
  }

  // A row's element of a tensor that has one for each.
  Real& statistic(const TensorView& tensor, int64_t head, int64_t row) const {
    return *tensor.at<Real>(sequence.query_batch, head, sequence.first_row + row);
  }

  // The rows after the last, which a register tile may cover, become zeros.
  void pack(Matrix<Real> to, const TensorView& tensor, int64_t columns, Real factor = 1) const {
    for_each_head(tensor, columns, [&](int64_t first, const TensorRows& from) {
      pack_row_major<Real>(to.from(first), from, factor);
    });
    std::fill(to[rows], to[round_up(rows, kDecodeRowTile<Real>)], Real{0});
  }

  // Calls visit(keys, values, their range) in steps, over all that the mask does not hide.
  template <bool kTakesBytes = false, class Visit>
  void sweep(Range all_keys, Visit visit) {
    if (is_packed()) return sweep_packed(all_keys, visit);
    const auto in_place = [&](auto element) { sweep_in_place<decltype(element)>(all_keys, visit); };
    if constexpr (kTakesBytes && std::is_same_v<Real, float>) {
      if (params_.key_scales) return with_byte(params_.key.dtype, in_place);
    }
    with_element<Real>(params_.key.dtype, in_place);
  }

  // From a step's dot products to its scores. Lanes past the last key end up hidden.
  SDPA_INLINE void adjust(Matrix<Real> scores, Range keys, Kept<Real> kept = {}) {
    const bool shows_every_lane =
        keys.size() % kLanes<Real> == 0 && seen_by_all_.intersect(keys).size() == keys.size();
    if (has_steps_ || !shows_every_lane) adjust_heads(scores, keys, kept);
  }

  void differentiate_function(Matrix<Real> grads, Matrix<Real> memo, Range keys) {
    for_each_head_of(grads, keys, {{}, memo}, [&](const RowScores<Real>& head) {
      functions.differentiate(head.grid(), head.scores, head.kept.memo);
    });
  }

  Sequence sequence;
  int64_t first_head = 0, rows = 0;
  // The keys that softmax takes at once in place. That decides how sums round, so unlike the length
  // of a step it does not depend on where the keys lie.
  int64_t grain = 0;
  Prefetcher prefetcher;
  FunctionRunner functions;

 private:
  // A lone row leaves the core idle, so keys that lie in one piece stream in best in long steps,
  // which the hardware's own prefetcher follows.
  bool streams(int64_t folded_rows) const {
    const TensorView &key = params_.key, &value = params_.value;
    return folded_rows == 1 && !params_.tables.block_table &&
           element_bytes(key.dtype) == sizeof(Real) && key.row_stride == params_.key_dim &&
           value.row_stride == params_.value_dim;
  }

  int64_t step_in_place(int64_t folded_rows) const {
    return streams(folded_rows) ? kKeyTile : short_step(folded_rows);
  }

  // Enough keys to spread the cost of a step, and few enough to keep memory busy through it.
  int64_t short_step(int64_t folded_rows) const {
    if (params_.functions) return kKeyTile;
    if constexpr (kLoadsPrefetch) return step_of_loads(element_bytes(params_.key.dtype));
    const int64_t key_bytes =
        larger(params_.key_dim, params_.value_dim) * element_bytes(params_.key.dtype);
    const int64_t step_bytes =
        kDecodeStepBytes * smaller(ceil_div(folded_rows, kDecodeRowTile<Real>), 4);
    int64_t step = kLeastDecodeStep;
    while (step < kKeyTile && 2 * step * key_bytes <= step_bytes) step *= 2;
    return step;
  }

  // Keys that lie transposed, as some caches keep them, have no rows to read in place.
  bool packs(int64_t folded_rows) const {
    if (params_.key.column_stride != 1 || params_.value.column_stride != 1) return true;
    if (params_.key_scales && std::is_same_v<Real, double>) return true;
    // In place, every score ends in a sum across lanes, which weighs more the shorter the keys are.
    const int64_t vectors = ceil_div(params_.key_dim, kLanes<Real>);
    return folded_rows >= std::clamp(3 * vectors, kLeastRowsToPack, kRowsAlwaysPacked);
  }

  // The first `size` of the keys, after any that the mask hides from the whole group.
  Range next_tile(Range keys, int64_t size) const {
    for (; !keys.empty(); keys.begin += size) {
      const Range tile = keys.intersect({keys.begin, keys.begin + size});
      if (!map_.may_hide()) return tile;
      Range seen;
      for (int64_t head = first_head; head < first_head + heads_; ++head) {
        seen = seen.hull(map_.trim(sequence.index, head, 0, tile, Cell::kFaint));
      }
      if (!seen.empty()) return seen;
    }
    return {};
  }

  template <class Element, class Visit>
  void sweep_in_place(Range all_keys, Visit visit) const {
    const int64_t size = step_in_place(rows);
    // Only the ends of a tile are trimmed, and a hidden block of the usual size must not be read.
    const int64_t tile_size = params_.functions ? kKeyTile : kDecodeKeyTile;
    for (Range tile = next_tile(all_keys, tile_size); !tile.empty();) {
      const Range upcoming = next_tile({tile.end, all_keys.end}, tile_size);
      const TileInPlace<Element> keys(key_rows(params_, sequence, first_head, tile), upcoming, size,
                                      streams(rows));
      const TileInPlace<Element> values(value_rows(params_, sequence, first_head, tile), upcoming,
                                        size, streams(rows));
      for (int64_t first = 0; first < tile.size(); first += size) {
        const Range step{first, smaller(first + size, tile.size())};
        visit(keys.step(step), values.step(step), step.shifted(tile.begin));
      }
      tile = upcoming;
    }
  }

  template <class Visit>
  void sweep_packed(Range all_keys, Visit visit) {
    const auto ask = [&](const TensorRows& run, int64_t) { prefetcher.request(run); };
    for (Range tile = next_tile(all_keys, kKeyTile); !tile.empty();) {
      const Range upcoming = next_tile({tile.end, all_keys.end}, kKeyTile);
      packed_keys_->pack(key_rows(params_, sequence, first_head, tile), prefetcher);
      packed_values_->pack(value_rows(params_, sequence, first_head, tile), prefetcher);
      prefetcher.forget();
      value_rows(params_, sequence, first_head, upcoming).for_each_run(ask);
      key_rows(params_, sequence, first_head, upcoming).for_each_run(ask);
      visit(*packed_keys_, *packed_values_, tile);
      tile = upcoming;
    }
  }

  template <class Visit>
  SDPA_INLINE void for_each_head_of(Matrix<Real> scores, Range keys, Kept<Real> kept, Visit visit) {
    for (int64_t head = first_head, first = 0; first < rows; ++head, first += sequence.rows)
      visit(RowScores<Real>{scores.from(first), sequence, head, keys, functions, kept.from(first)});
  }

  __attribute__((noinline)) void adjust_heads(Matrix<Real> scores, Range keys, Kept<Real> kept) {
    for_each_head_of(scores, keys, kept,
                     [&](const RowScores<Real>& head) { adjust_scores(params_, head); });
  }

  const ForwardParams& params_;
  const MaskMap<Real>& map_;
  int64_t heads_;
  bool has_steps_;
  Range seen_by_all_;
  std::optional<PackedKeys<Real>> packed_keys_, packed_values_;
};

}  // namespace sdpa::cpu::SDPA_ISA
