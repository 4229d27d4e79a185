// Attention for a few query rows (flash-decoding). The rows of all heads in a group are folded into
// one matrix, so keys and values are read once. Long key ranges are split across threads, and the
// partial softmaxes merged. Here scores lie rows by keys, so that a key is a vector lane.
#pragma once

#include "cpu/decode_products.h"
#include "cpu/mask_map.h"
#include "cpu/row_scores.h"
#include "cpu/schedule.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

// The softmax state of folded rows: row r of a group's head h is number h * rows + r.
template <class Real>
struct DecodeState {
  DecodeState(int64_t rows, int64_t value_dim) : output(rows, value_dim), statistics(2, rows) {}

  Real& row_max(int64_t row) const { return statistics[0][row]; }
  Real& row_sum(int64_t row) const { return statistics[1][row]; }

  // Takes in the same row's state over other keys.
  void merge(int64_t row, const DecodeState& other, int64_t other_row) const {
    const Real new_max = max(other.row_max(other_row), row_max(row));
    const Vector<Real> shift = exponent_shift(splat(new_max));
    const Vector<Real> mine = exp(row_max(row) - shift),
                       theirs = exp(other.row_max(other_row) - shift);
    for (int64_t d = 0; d < output.stride; d += kLanes<Real>) {
      store(output[row] + d,
            load(output[row] + d) * mine + load(other.output[other_row] + d) * theirs);
    }
    row_max(row) = new_max;
    row_sum(row) = row_sum(row) * mine[0] + other.row_sum(other_row) * theirs[0];
  }

  Buffer<Real> output, statistics;
};

template <class Element>
class DecodeWorker {
  using Real = Accumulator<Element>;

 public:
  // Splits leave their states in `parts`, each item's at its index times the most folded rows.
  DecodeWorker(const ForwardParams& params, const DecodePlan& plan, const MaskMap<Real>& map,
               const DecodeState<Real>& parts)
      : params_(params),
        plan_(plan),
        map_(map),
        parts_(parts),
        capacity_(round_up(plan.group_heads * params.max_rows, kDecodeRowTile<Real>)),
        state_(capacity_, params.value_dim),
        queries_(capacity_, params.key_dim),
        scores_(capacity_, kDecodeStep),
        lane_sums_(capacity_, kLanes<Real>),
        rescale_(1, capacity_),
        has_steps_(has_score_steps(params)) {}

  void attend(int64_t index) {
    const DecodeItem& item = start(index);
    for (int64_t head = 0; head < plan_.group_heads; ++head) {
      const Range rows{0, sequence_.rows};
      pack_row_major<Real>(
          queries_.from(head * rows.end),
          query_rows(params_.query, sequence_, first_head_ + head, rows, params_.key_dim),
          params_.scale);
      if (item.split > 0) continue;
      const FirstLogit<Real> first(params_, first_head_ + head);
      std::fill_n(&state_.row_max(head * rows.end), rows.end, first.row_max);
      std::fill_n(&state_.row_sum(head * rows.end), rows.end, first.row_sum);
    }
    std::fill(queries_[rows_], queries_[capacity_], Real{0});
    sweep(item.keys);
    if (item.splits == 1) return finish();
    std::copy(state_.output[0], state_.output[rows_], parts_.output[part_row(index)]);
    std::copy_n(&state_.row_max(0), rows_, &parts_.row_max(part_row(index)));
    std::copy_n(&state_.row_sum(0), rows_, &parts_.row_sum(part_row(index)));
  }

  // Once all items are attended: joins the splits that begin at this one.
  void merge_splits(int64_t index) {
    if (plan_.items[index].split > 0 || plan_.items[index].splits == 1) return;
    const DecodeItem& item = start(index);
    for (int64_t split = 0; split < item.splits; ++split) {
      for (int64_t row = 0; row < rows_; ++row)
        state_.merge(row, parts_, part_row(index + split) + row);
    }
    finish();
  }

 private:
  int64_t part_row(int64_t index) const { return index * plan_.group_heads * params_.max_rows; }

  const DecodeItem& start(int64_t index) {
    const DecodeItem& item = plan_.items[index];
    sequence_ = Sequence(params_, item.sequence);
    first_head_ = item.first_head;
    rows_ = plan_.group_heads * sequence_.rows;
    std::fill(state_.output[0], state_.output[capacity_], Real{0});
    std::fill_n(&state_.row_max(0), rows_, -kInfinity<Real>);
    std::fill_n(&state_.row_sum(0), rows_, Real{0});
    return item;
  }

  // The first tile's worth of the keys, after any that the mask hides from the whole group.
  Range next_tile(Range keys) const {
    for (; !keys.empty(); keys.begin += kDecodeKeyTile) {
      const Range tile = keys.intersect({keys.begin, keys.begin + kDecodeKeyTile});
      if (!params_.mask) return tile;
      Range seen;
      for (int64_t head = first_head_; head < first_head_ + plan_.group_heads; ++head) {
        seen = seen.hull(map_.trim(sequence_.index, head, 0, tile, Cell::kFaint));
      }
      if (!seen.empty()) return seen;
    }
    return {};
  }

  void sweep(Range all_keys) {
    seen_by_all_ = sequence_.keys_seen_by_all({0, sequence_.rows});
    std::fill_n(rescale_.data, capacity_, Real{0});
    for (int64_t row = 0; row < rows_; ++row) {
      store(lane_sums_[row], Vector<Real>{state_.row_sum(row)});  // All in lane 0.
    }
    for (Range key_tile = next_tile(all_keys); !key_tile.empty();) {
      const Range upcoming = next_tile({key_tile.end, all_keys.end});
      const TileInPlace<Element> keys(key_rows(params_, sequence_, first_head_, key_tile),
                                      upcoming);
      const TileInPlace<Element> values(value_rows(params_, sequence_, first_head_, key_tile),
                                        upcoming);
      for (int64_t first = 0; first < key_tile.size(); first += kDecodeStep) {
        const Range step{first, smaller(first + kDecodeStep, key_tile.size())};
        absorb(keys.step(step), values.step(step), step.shifted(key_tile.begin));
      }
      key_tile = upcoming;
    }
    for (int64_t row = 0; row < rows_; ++row)
      state_.row_sum(row) = sum_lanes(load(lane_sums_[row]));
  }

  // One step of the algorithm:
  //   S = Q K',   P = exp(S - row_max),   O = O * rescale + P V
  void absorb(const RowsInPlace<Element>& keys, const RowsInPlace<Element>& values, Range range) {
    score_in_place<Real>(scores_, queries_, rows_, keys);
    const bool shows_every_lane =
        range.size() % kLanes<Real> == 0 && seen_by_all_.intersect(range).size() == range.size();
    if (has_steps_ || !shows_every_lane) adjust_rows(range);
    for (int64_t row = 0; row < rows_; ++row) {
      rescale_[0][row] =
          update_row_softmax(scores_[row], range.size(), state_.row_max(row), lane_sums_[row]);
    }
    WeightedSum<Element>{state_.output, scores_, rescale_.data, values}.run(rows_);
  }

  void adjust_rows(Range keys) const {
    for (int64_t head = first_head_, folded = 0; folded < rows_; ++head) {
      for (int64_t row = 0; row < sequence_.rows; ++row, ++folded) {
        adjust_scores(params_, RowScores<Real>{scores_[folded], sequence_, head, row, keys});
      }
    }
  }

  void finish() const {
    for (int64_t head = first_head_, folded = 0; folded < rows_; ++head) {
      for (int64_t row = 0; row < sequence_.rows; ++row, ++folded) {
        const auto row_in = [&](const TensorView& tensor) {
          return query_rows(tensor, sequence_, head, {row, row + 1}, params_.value_dim);
        };
        unpack(row_in(params_.out), state_.output.from(folded),
               inverse_sum(state_.row_sum(folded)));
        *row_in(params_.row_max).template as<Real>().data = state_.row_max(folded);
        *row_in(params_.row_sum).template as<Real>().data = state_.row_sum(folded);
      }
    }
  }

  const ForwardParams& params_;
  const DecodePlan& plan_;
  const MaskMap<Real>& map_;
  const DecodeState<Real>& parts_;
  int64_t capacity_;
  DecodeState<Real> state_;
  Buffer<Real> queries_;    // folded rows x key_dim, scaled
  Buffer<Real> scores_;     // folded rows x keys
  Buffer<Real> lane_sums_;  // Each row_sum, spread over a vector.
  Buffer<Real> rescale_;
  bool has_steps_;
  Range seen_by_all_;
  Sequence sequence_;
  int64_t first_head_ = 0, rows_ = 0;
};

template <class Element>
void decode(const ForwardParams& params, const ThreadPool& pool) {
  using Real = Accumulator<Element>;
  static_assert(kMaxDecodeRows <= kCellRows, "one band of the mask's map must cover all rows");
  constexpr int64_t kMergedRowsPerThread = 512;
  const MaskMap<Real> map(params, pool);
  const DecodePlan plan = plan_decode(params, pool.threads);
  const int64_t items = plan.items.size();
  const int64_t part_rows = plan.any_split ? items * plan.group_heads * params.max_rows : 0;
  const DecodeState<Real> parts(part_rows, params.value_dim);
  auto workers = several<DecodeWorker<Element>>(plan.workers, params, plan, map, parts);
  share_out(pool, plan.workers, items,
            [&](int64_t worker, int64_t item) { workers[worker].attend(item); });
  if (!plan.any_split) return;
  share_out(pool, smaller(plan.workers, part_rows / kMergedRowsPerThread), items,
            [&](int64_t worker, int64_t item) { workers[worker].merge_splits(item); });
}

}  // namespace sdpa::cpu::SDPA_ISA
