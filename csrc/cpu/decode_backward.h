// The backward of decode.h. All rows that see a key are at hand at once, so each step finishes its
// keys' gradients and writes them where they belong.
#pragma once

#include "cpu/gradient_sums.h"
#include "cpu/row_group.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class DecodeBackwardWorker {
  struct RowTerms {
    Real shift, normalizer;
    Real delta;  // sum(out * grad_out) - grad_lse
  };

 public:
  DecodeBackwardWorker(const BackwardParams& params, const BackwardPlan& plan,
                       const MaskMap<Real>& map, const SharedSums<Real>& shared)
      : params_(params),
        plan_(plan),
        shared_(shared),
        group_(params, map, plan.group_heads, kDottedAndSummed, kDotted),
        queries_(group_.capacity(), params.key_dim),
        grad_out_(group_.capacity(), params.value_dim),
        grad_query_(group_.capacity(), larger(params.key_dim, params.value_dim)),
        weights_(score_buffer()),
        grad_scores_(score_buffer()),
        squashed_(params.softcap != 0 ? score_buffer() : Buffer<Real>()),
        memo_(keeps_memo(params) ? score_buffer() : Buffer<Real>()),
        key_gradients_(group_.most_keys(), larger(params.key_dim, params.value_dim)),
        terms_(group_.capacity()),
        ones_(group_.capacity(), 1) {}

  void differentiate(const BackwardUnit& unit) {
    for (int64_t index = unit.sequences.begin; index < unit.sequences.end; ++index) {
      for (int64_t head = unit.heads.begin; head < unit.heads.end; head += plan_.group_heads) {
        group_.select(index, head);
        start();
        sweep();
        finish();
      }
    }
  }

  const FunctionRunner& functions() const { return group_.functions; }

 private:
  Buffer<Real> score_buffer() const {
    return Buffer<Real>::for_column_walks(group_.capacity(), group_.most_keys());
  }

  void start() {
    const Matrix<Real> out = grad_query_;  // Idle so far.
    group_.pack(queries_, params_.query, params_.key_dim, params_.scale);
    group_.pack(grad_out_, params_.grad_out, params_.value_dim);
    group_.pack(out, params_.out, params_.value_dim);
    group_.for_each_row([&](int64_t folded, int64_t head, int64_t row) {
      const Real row_sum = group_.statistic(params_.row_sum, head, row);
      // Where one key has all the weight, delta must equal its dP, rounding errors included.
      const auto sum = group_.is_packed() && row_sum == 1 ? dot_in_order<Real> : dot_by_lanes<Real>;
      Real delta = sum(grad_out_[folded], out[folded], params_.value_dim);
      if (params_.grad_lse) delta -= group_.statistic(params_.grad_lse, head, row);
      const Real row_max = group_.statistic(params_.row_max, head, row);
      terms_[folded] = {exponent_shift(splat(row_max))[0], inverse_sum(row_sum), delta};
    });
    std::fill(grad_query_[0], grad_query_[round_up(group_.rows, kDecodeRowTile<Real>)], Real{0});
  }

  void sweep() {
    const Sequence& sequence = group_.sequence;
    const Range seen = decoded_keys(params_, sequence);
    const Range owed = params_.key_gradients_are_zero ? Range{} : Range{0, sequence.keys};
    int64_t written = 0;
    group_.sweep(seen, [&](const auto& keys, const auto& values, Range range) {
      clear_gradients(owed.intersect({written, range.begin}));
      absorb(keys, values, range);
      written = range.end;
    });
    clear_gradients(owed.intersect({written, sequence.keys}));
  }

  // One step of the algorithm:
  //   P = exp(S - row_max) / row_sum,   dP = dO V',   dS = P * (dP - delta)
  //   dQ += dS K,   dK = dS' Q,   dV = P' dO
  template <class Keys>
  void absorb(const Keys& keys, const Keys& values, Range range) {
    const int64_t rows = group_.rows;
    dot<Real>(weights_, queries_, rows, keys);
    group_.adjust(weights_, range, {squashed_, memo_});
    dot<Real>(grad_scores_, grad_out_, rows, values);
    differentiate_softmax(range.size());
    if (params_.grad_mask) add_to_mask_gradient(range);
    if (params_.functions) group_.differentiate_function(grad_scores_, memo_, range);
    if (shared_.slope_terms) add_to_slope_terms(range);
    if (params_.softcap != 0) differentiate_softcap(range.size());

    sum_over_keys<Real>(grad_query_, grad_scores_, ones_.data(), rows, keys);
    sum_over_rows(key_gradients(range), grad_scores_, queries_);
    sum_over_rows(value_gradients(range), weights_, grad_out_);
  }

  void differentiate_softmax(int64_t keys) {
    for (int64_t row = 0; row < group_.rows; ++row) {
      const auto [shift, normalizer, delta] = terms_[row];
      Real *weights = weights_[row], *grads = grad_scores_[row];
      for (int64_t key = 0; key < keys; key += kLanes<Real>) {
        const Vector<Real> weight = exp(load(weights + key) - shift) * normalizer;
        store(weights + key, weight);
        store(grads + key, weight * (load(grads + key) - delta));
      }
    }
  }

  void differentiate_softcap(int64_t keys) {
    for (int64_t row = 0; row < group_.rows; ++row) {
      for (int64_t key = 0; key < keys; key += kLanes<Real>) {
        store(grad_scores_[row] + key,
              load(grad_scores_[row] + key) * Softcap::slope(load(squashed_[row] + key)));
      }
    }
  }

  // Strides of zero do the summing for a broadcast mask.
  void add_to_mask_gradient(Range keys) const {
    const TensorView& gradient = params_.grad_mask;
    group_.for_each_row([&](int64_t folded, int64_t head, int64_t row) {
      Real* sums = gradient.at<Real>(group_.sequence.index, head, row);
      for (int64_t key = 0; key < keys.size(); key += kLanes<Real>) {
        const int64_t count = keys.size() - key;
        const Vector<Real> terms = load_some<Real>(grad_scores_[folded] + key, 1, count);
        if (gradient.column_stride == 0) {
          *sums += sum_lanes(terms);
        } else {
          Real* place = sums + keys.begin + key;
          store_some(place, load_some<Real>(place, 1, count) + terms, count);
        }
      }
    });
  }

  void add_to_slope_terms(Range keys) const {
    group_.for_each_row([&](int64_t folded, int64_t head, int64_t row) {
      const int64_t corner = keys.begin - (row + group_.sequence.diagonal);
      Vector<Real> sum{};
      for (int64_t key = 0; key < keys.size(); key += kLanes<Real>) {
        sum += Alibi::distances<Real>(corner + key) *
               load_some<Real>(grad_scores_[folded] + key, 1, keys.size() - key);
      }
      group_.statistic(shared_.slope_terms, head, row) -= sum_lanes(sum);
    });
  }

  // gradient = weights' x rows
  void sum_over_rows(const TensorRows& gradient, Matrix<Real> weights, Matrix<Real> rows) {
    const bool is_like_a_buffer = element_bytes(gradient.tensor.dtype) == sizeof(Real) &&
                                  gradient.columns % kLanes<Real> == 0;
    multiply<Left::kTransposed, Real, Real>(
        {is_like_a_buffer ? gradient.as<Real>() : key_gradients_, weights, rows,
         gradient.rows.size(), gradient.columns, group_.rows, Update<Real>::overwrite()},
        group_.prefetcher);
    if (!is_like_a_buffer) unpack<Real>(gradient, key_gradients_);
  }

  void clear_gradients(Range keys) {
    if (keys.empty()) return;
    std::fill(key_gradients_[0], key_gradients_[1], Real{0});
    const Matrix<Real> zeros{key_gradients_.data, 0};
    unpack<Real>(key_gradients(keys), zeros);
    unpack<Real>(value_gradients(keys), zeros);
  }

  TensorRows key_gradients(Range keys) const {
    return of_keys(params_.grad_key, keys, params_.key_dim);
  }
  TensorRows value_gradients(Range keys) const {
    return of_keys(params_.grad_value, keys, params_.value_dim);
  }
  TensorRows of_keys(const TensorView& gradient, Range keys, int64_t dim) const {
    const Sequence& sequence = group_.sequence;
    return {gradient, sequence.key_batch, params_.key_head(group_.first_head),
            keys.shifted(sequence.first_key), dim};
  }

  void finish() const {
    group_.for_each_head(params_.grad_query, params_.key_dim,
                         [&](int64_t first, const TensorRows& to) {
                           unpack<Real>(to, grad_query_.from(first), params_.scale);
                         });
    if (!params_.sinks) return;
    // A sink is a key whose value is zero, so its dS is -P * delta.
    group_.for_each_row([&](int64_t folded, int64_t head, int64_t row) {
      const auto [shift, normalizer, delta] = terms_[folded];
      const Real weight = exp(splat(*params_.sinks.at<Real>(0, head) - shift))[0] * normalizer;
      group_.statistic(shared_.sink_terms, head, row) = -weight * delta;
    });
  }

  const BackwardParams& params_;
  const BackwardPlan& plan_;
  const SharedSums<Real>& shared_;
  RowGroup<Real> group_;
  Buffer<Real> queries_, grad_out_, grad_query_;  // folded rows x dim; the queries are scaled
  Buffer<Real> weights_, grad_scores_, squashed_, memo_;  // folded rows x keys
  Buffer<Real> key_gradients_;                            // A step's dK or dV, on its way out.
  std::vector<RowTerms> terms_;
  std::vector<Real> ones_;
};

template <class Real>
void decode_backward(const BackwardParams& params, const ThreadPool& pool) {
  const MaskMap<Real> map(params, pool);
  const BackwardPlan plan = plan_decode_backward(params, pool.threads);
  const SharedSums<Real> shared(params, plan);
  auto workers = several<DecodeBackwardWorker<Real>>(plan.workers, params, plan, map, shared);
  plan.share_out(pool, [&](int64_t worker, int64_t item, int64_t) {
    workers[worker].differentiate(plan.units[item]);
  });
  for (const auto& worker : workers) worker.functions().hand_in_sums();
  shared.add_up_row_terms(params, plan);
}

}  // namespace sdpa::cpu::SDPA_ISA
