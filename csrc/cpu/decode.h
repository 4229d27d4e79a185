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

  // Takes in the same row's state over other keys.
  void merge(int64_t row, const DecodeState& other, int64_t other_row) const {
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
  // Splits leave their states in `parts`, each item's at its index times the most folded rows.
  DecodeWorker(const ForwardParams& params, const DecodePlan& plan, const MaskMap<Real>& map,
               const DecodeState<Real>& parts)
      : params_(params),
        plan_(plan),
        parts_(parts),
        group_(params, map, plan.group_heads, kDotted, kSummed),
        state_(group_.capacity(), params.value_dim),
        queries_(group_.capacity(), params.key_dim),
        scores_(Buffer<Real>::for_column_walks(group_.capacity(), group_.most_keys())),
        rescale_(1, group_.capacity()) {}

  void attend(int64_t index) {
    const DecodeItem& item = start(index);
    const int64_t rows = group_.rows;
    group_.pack(queries_, params_.query, params_.key_dim, params_.scale);
    if (item.split == 0 && params_.sinks) {
      group_.for_each_row([&](int64_t folded, int64_t head, int64_t) {
        const FirstLogit<Real> first(params_, head);
        state_.row_max(folded) = first.row_max;
        state_.row_sum(folded) = first.row_sum;
      });
    }
    sweep(item.keys);
    if (item.splits == 1) return finish();
    std::copy(state_.output[0], state_.output[rows], parts_.output[part_row(index)]);
  }

  // Once all items are attended: joins the splits that begin at this one.
  void merge_splits(int64_t index) {
    if (plan_.items[index].split > 0 || plan_.items[index].splits == 1) return;
    const DecodeItem& item = start(index);
    for (int64_t split = 0; split < item.splits; ++split) {
      for (int64_t row = 0; row < group_.rows; ++row)
        state_.merge(row, parts_, part_row(index + split) + row);
    }
    finish();
  }

 private:
  int64_t part_row(int64_t index) const { return index * group_.most_rows(); }

  const DecodeItem& start(int64_t index) {
    const DecodeItem& item = plan_.items[index];
    group_.select(item.sequence, item.first_head);
    std::fill(state_.output[0], state_.output[round_up(group_.rows, kDecodeRowTile<Real>)],
              Real{0});
    for (int64_t row = 0; row < group_.rows; ++row) state_.row_max(row) = -kInfinity<Real>;
    return item;
  }

  void sweep(Range all_keys) {
    std::fill_n(rescale_.data, group_.capacity(), Real{0});
    for (int64_t row = 0; row < group_.rows; ++row) {
      store(state_.lane_sums(row), Vector<Real>{state_.row_sum(row)});  // All in lane 0.
    }
    group_.sweep(all_keys, [&](const auto& keys, const auto& values, Range range) {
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
    for (int64_t row = 0; row < rows; ++row) {
      rescale_[0][row] = update_row_softmax(scores_[row], range.size(), state_.row_max(row),
                                            state_.lane_sums(row));
    }
    sum_over_keys<Real>(state_.output, scores_, rescale_.data, rows, values);
  }

  void finish() const {
    group_.for_each_row([&](int64_t folded, int64_t head, int64_t row) {
      unpack(query_rows(params_.out, group_.sequence, head, {row, row + 1}, params_.value_dim),
             state_.output.from(folded), inverse_sum(state_.row_sum(folded)));
      group_.statistic(params_.row_max, head, row) = state_.row_max(folded);
      group_.statistic(params_.row_sum, head, row) = state_.row_sum(folded);
    });
  }

  const ForwardParams& params_;
  const DecodePlan& plan_;
  const DecodeState<Real>& parts_;
  RowGroup<Real> group_;
  DecodeState<Real> state_;
  Buffer<Real> queries_;  // folded rows x key_dim, scaled
  Buffer<Real> scores_;   // folded rows x keys
  Buffer<Real> rescale_;
};

template <class Real>
void decode(const ForwardParams& params, const ThreadPool& pool) {
  constexpr int64_t kMergedRowsPerThread = 512;
  const MaskMap<Real> map(params, pool);
  const DecodePlan plan = plan_decode(params, pool.threads);
  const int64_t items = plan.items.size();
  const int64_t item_rows = plan.group_heads * smaller(params.max_rows, kMaxDecodeRows);
  const int64_t part_rows = plan.any_split ? items * item_rows : 0;
  const DecodeState<Real> parts(part_rows, params.value_dim);
  auto workers = several<DecodeWorker<Real>>(plan.workers, params, plan, map, parts);
  share_out(pool, plan.workers, plan.runs,
            [&](int64_t worker, int64_t item, int64_t) { workers[worker].attend(item); });
  if (!plan.any_split) return;
  share_out(pool, smaller(plan.workers, part_rows / kMergedRowsPerThread), items,
            [&](int64_t worker, int64_t item) { workers[worker].merge_splits(item); });
}

}  // namespace sdpa::cpu::SDPA_ISA
