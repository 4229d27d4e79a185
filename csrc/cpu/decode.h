// Attention for a few query rows (flash-decoding). The rows of all heads in a group are folded into
// one matrix, so keys and values are read once. Long key ranges are split across threads, and the
// partial softmaxes merged. Here scores lie rows by keys, so that a key is a vector lane.
#pragma once

#include "cpu/row_group.h"
#include "cpu/schedule.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

// The softmax state of folded rows.
template <class Real>
struct DecodeState {
  DecodeState(int64_t rows, int64_t value_dim)
      : width(round_up(value_dim, kLanes<Real>)), output(rows, width + 2 * kLanes<Real>) {}

  // They follow each row's output, which spares a tiny call two allocations.
  Real* lane_sums(int64_t row) const { return output[row] + width; }  // While it is being summed.
  Real& row_max(int64_t row) const { return output[row][width + kLanes<Real>]; }
  Real& row_sum(int64_t row) const { return output[row][width + kLanes<Real> + 1]; }

  // Rows that have seen nothing.
  void clear(int64_t rows) const {
    std::fill(output[0], output[round_up(rows, kDecodeRowTile<Real>)], Real{0});
    for (int64_t row = 0; row < rows; ++row) row_max(row) = -kInfinity<Real>;
  }

  // Takes in the same row's state over other keys. Inlined copies might round differently.
  __attribute__((noinline)) void merge(int64_t row, const DecodeState& other,
                                       int64_t other_row) const {
    const Real new_max = max(other.row_max(other_row), row_max(row));
    const Vector<Real> shift = exponent_shift(splat(new_max));
    const Vector<Real> mine = exp(row_max(row) - shift),
                       theirs = exp(other.row_max(other_row) - shift);
    for (int64_t d = 0; d < width; d += kLanes<Real>) {
      store(output[row] + d,
            load(output[row] + d) * mine + load(other.output[other_row] + d) * theirs);
    }
    row_max(row) = new_max;
    row_sum(row) = row_sum(row) * mine[0] + other.row_sum(other_row) * theirs[0];
  }

  int64_t width;
  Buffer<Real> output;
};

template <class Real>
class DecodeWorker {
 public:
  // Splits that are items of their own leave their states in `parts`.
  DecodeWorker(const ForwardParams& params, const DecodePlan& plan, const MaskMap<Real>& map,
               const DecodeState<Real>& parts)
      : params_(params),
        parts_(parts),
        group_(params, map, plan.group_heads, kDotted, kSummed),
        state_(group_.capacity(), params.value_dim),
        total_(plan.any_split ? group_.capacity() : 0, params.value_dim),
        queries_(group_.capacity(), params.key_dim),
        scores_(Buffer<Real>::for_column_walks(group_.capacity(), group_.most_keys())),
        rescale_(1, group_.capacity()) {}

  void attend(const DecodeItem& item) {
    group_.select(item.sequence, item.first_head);
    group_.pack(queries_, params_.query, params_.key_dim, params_.scale);
    const bool merges = item.splits > 1 && !item.is_spread();
    if (merges) total_.clear(group_.rows);
    for (int64_t split = item.own.begin; split < item.own.end; ++split) {
      state_.clear(group_.rows);
      if (split == 0 && params_.sinks) see_sinks();
      sweep(item.keys_of(split));
      if (merges) take_in(state_, 0);
    }
    if (!item.is_spread()) return finish(merges ? total_ : state_);
    std::copy(state_.output[0], state_.output[group_.rows],
              parts_.output[item.first_part_row + item.own.begin * group_.rows]);
  }

  // Once all items are attended: joins the splits that begin at this one, in the same order.
  void merge_splits(const DecodeItem& item) {
    if (!item.is_spread() || item.own.begin > 0) return;
    group_.select(item.sequence, item.first_head);
    total_.clear(group_.rows);
    for (int64_t split = 0; split < item.splits; ++split)
      take_in(parts_, item.first_part_row + split * group_.rows);
    finish(total_);
  }

 private:
  void take_in(const DecodeState<Real>& part, int64_t first_row) const {
    for (int64_t row = 0; row < group_.rows; ++row) total_.merge(row, part, first_row + row);
  }

  void see_sinks() const {
    group_.for_each_row([&](int64_t folded, int64_t head, int64_t) {
      const FirstLogit<Real> first(params_, head);
      state_.row_max(folded) = first.row_max;
      state_.row_sum(folded) = first.row_sum;
    });
  }

  void sweep(Range all_keys) {
    std::fill_n(rescale_.data, group_.capacity(), Real{0});
    for (int64_t row = 0; row < group_.rows; ++row) {
      store(state_.lane_sums(row), Vector<Real>{state_.row_sum(row)});  // All in lane 0.
    }
    group_.template sweep<true>(all_keys, [&](const auto& keys, const auto& values, Range range) {
      absorb(keys, values, range);
    });
    for (int64_t row = 0; row < group_.rows; ++row)
      state_.row_sum(row) = sum_lanes(load(state_.lane_sums(row)));
  }

  // One step of the algorithm:
  //   S = Q K',   P = exp(S - row_max),   O = O * rescale + P V
  template <class Keys>
  void absorb(const Keys& keys, const Keys& values, Range range) {
    const int64_t rows = group_.rows;
    dot<Real>(scores_, queries_, rows, keys);
    group_.adjust(scores_, range);
    if constexpr (std::is_same_v<Keys, PackedKeys<Real>>) {
      weigh(scores_, values);
    } else {
      const int64_t grain = group_.grain;
      for (int64_t first = 0; first < values.count; first += grain)
        weigh(scores_.from(0, first), values.part({first, smaller(first + grain, values.count)}));
    }
  }

  template <class Keys>
  SDPA_INLINE void weigh(Matrix<Real> scores, const Keys& values) {
    for (int64_t row = 0; row < group_.rows; ++row) {
      rescale_[0][row] =
          update_row_softmax(scores[row], values.count, state_.row_max(row), state_.lane_sums(row));
    }
    sum_over_keys<Real>(state_.output, scores, rescale_.data, group_.rows, values);
  }

  void finish(const DecodeState<Real>& state) const {
    group_.for_each_row([&](int64_t folded, int64_t head, int64_t row) {
      unpack(query_rows(params_.out, group_.sequence, head, {row, row + 1}, params_.value_dim),
             state.output.from(folded), inverse_sum(state.row_sum(folded)));
      group_.statistic(params_.row_max, head, row) = state.row_max(folded);
      group_.statistic(params_.row_sum, head, row) = state.row_sum(folded);
    });
  }

  const ForwardParams& params_;
  const DecodeState<Real>& parts_;
  RowGroup<Real> group_;
  DecodeState<Real> state_, total_;  // Over one split, and over those so far.
  Buffer<Real> queries_;             // folded rows x key_dim, scaled
  Buffer<Real> scores_;              // folded rows x keys
  Buffer<Real> rescale_;
};

template <class Real>
void decode(const ForwardParams& params, const ThreadPool& pool) {
  constexpr int64_t kMergedRowsPerThread = 512;
  const MaskMap<Real> map(params, pool);
  const DecodePlan plan = plan_decode(params, pool.threads);
  const DecodeState<Real> parts(plan.part_rows, params.value_dim);
  auto workers = several<DecodeWorker<Real>>(plan.workers, params, plan, map, parts);
  share_out(pool, plan.workers, plan.runs, [&](int64_t worker, int64_t item, int64_t) {
    workers[worker].attend(plan.items[item]);
  });
  if (plan.part_rows == 0) return;
  share_out(pool, smaller(plan.workers, plan.part_rows / kMergedRowsPerThread), plan.items.size(),
            [&](int64_t worker, int64_t item) { workers[worker].merge_splits(plan.items[item]); });
}

}  // namespace sdpa::cpu::SDPA_ISA
