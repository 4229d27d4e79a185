// Where backward adds up its gradients, in the accumulation type, until they are complete.
#pragma once

#include "cpu/patch.h"
#include "cpu/prefetcher.h"
#include "cpu/schedule.h"
#include "cpu/scores.h"

namespace sdpa::cpu::SDPA_ISA {

// Sums that outlive a work item, because another round or the final reduction takes them up.
// Where a gradient has the dtype and layout for it, it holds its own sums.
template <class Real>
class SharedSums {
 public:
  SharedSums(const BackwardParams& params, const BackwardPlan& plan) {
    const int64_t batch = params.tables.cu_seqlens_q ? 1 : params.sequences;
    const auto for_rows = [&](Buffer<Real>& terms) {
      terms = Buffer<Real>(batch * params.heads, params.rows);
      std::fill(terms[0], terms[batch * params.heads], Real{0});
      return TensorView{terms.data, kDtype, params.heads * terms.stride, terms.stride, 1, 1};
    };
    if (params.grad_sinks) sink_terms = for_rows(storage_[0]);
    if (params.grad_alibi_slopes) slope_terms = for_rows(storage_[4]);
    if (plan.parts == 1) return;
    // A query tile's sums are packed before use, so any layout will do for them.
    grad_query = params.grad_query.dtype == kDtype
                     ? params.grad_query
                     : allocate(storage_[1], batch, params.heads, params.rows, params.key_dim);
    const auto for_keys = [&](const TensorView& gradient, Buffer<Real>& storage, int64_t heads,
                              int64_t dim) {
      const bool is_like_a_buffer = gradient.dtype == kDtype && gradient.row_stride == dim &&
                                    dim * sizeof(Real) % kCacheLine == 0;
      return is_like_a_buffer ? gradient
                              : allocate(storage, params.key_batches, heads, params.keys, dim);
    };
    grad_key = for_keys(params.grad_key, storage_[2], params.key_heads, params.key_dim);
    grad_value = for_keys(params.grad_value, storage_[3], params.value_heads, params.value_dim);
  }

  static TensorView allocate(Buffer<Real>& storage, int64_t batch, int64_t heads, int64_t rows,
                             int64_t columns) {
    storage = Buffer<Real>(batch * heads * rows, columns);
    const int64_t head_stride = rows * storage.stride;
    return {storage.data, kDtype, heads * head_stride, head_stride, storage.stride, 1};
  }

  void add_up_row_terms(const BackwardParams& params, const BackwardPlan& plan) const {
    if (sink_terms) add_up(sink_terms, params.grad_sinks, params, plan);
    if (slope_terms) add_up(slope_terms, params.grad_alibi_slopes, params, plan);
  }

  TensorView grad_query, grad_key, grad_value;
  TensorView sink_terms, slope_terms;  // Each row's share of its head's gradient.

 private:
  static constexpr Dtype kDtype = std::is_same_v<Real, float> ? Dtype::kFloat32 : Dtype::kFloat64;

  // Of the plan's own sequences: another kernel may have others.
  static void add_up(const TensorView& terms, const TensorView& gradient,
                     const BackwardParams& params, const BackwardPlan& plan) {
    for (int64_t head = 0; head < params.heads; ++head) {
      double sum = 0;
      for (int64_t index = 0; index < params.sequences; ++index) {
        const Sequence sequence(params, index);
        if (is_decoded(params, sequence) != plan.decodes) continue;
        const Real* rows = terms.at<Real>(sequence.query_batch, head, sequence.first_row);
        for (int64_t row = 0; row < sequence.rows; ++row) sum += rows[row];
        if (gradient.batch_stride != 0) *gradient.at<Real>(index, head) += std::exchange(sum, 0);
      }
      *gradient.at<Real>(0, head) += sum;
    }
  }

  Buffer<Real> storage_[5];
};

// dK and dV of the family of heads at hand. With one round they live in the worker's own memory,
// which the next family reuses while it is still in cache.
template <class Real>
class KeySums {
  struct Side {
    const TensorView& gradient;
    int64_t dim, heads_per_kv_head;
    Real scale;
    TensorView sums;
    Buffer<Real> storage;
  };

 public:
  KeySums(const BackwardParams& params, const BackwardPlan& plan, const SharedSums<Real>& shared)
      : plan_(plan),
        skips_unseen_keys_(params.key_gradients_are_zero),
        key_{params.grad_key,    params.key_dim,  params.heads / params.key_heads,
             Real(params.scale), shared.grad_key, {}},
        value_{params.grad_value,
               params.value_dim,
               params.heads / params.value_heads,
               Real(params.dropout.keep_scale),
               shared.grad_value,
               {}} {
    if (plan.parts > 1) return;
    for (Side* side : {&key_, &value_}) {
      const int64_t kv_heads = plan.family_heads / side->heads_per_kv_head;
      side->sums =
          SharedSums<Real>::allocate(side->storage, 1, kv_heads, params.max_keys, side->dim);
    }
  }

  void select(const Sequence& sequence, int64_t first_head, Part part) {
    sequence_ = sequence;
    first_head_ = first_head;
    part_ = part;
    owed_ = skips_unseen_keys_ ? sequence.keys_seen_by_any({0, sequence.rows})
                               : Range{0, sequence.keys};
  }

  Matrix<Real> keys(const Patch& patch) const { return at(key_, patch.head, patch.keys.begin); }
  Matrix<Real> values(const Patch& patch) const { return at(value_, patch.head, patch.keys.begin); }

  void clear() const {
    for_each_tile([](const TensorRows& gradient, Matrix<Real> sums, Real) {
      std::fill_n(sums.data, gradient.rows.size() * sums.stride, Real{0});
    });
  }

  void write() const { for_each_tile(unpack<Real>); }

  void request_gradients(Prefetcher& prefetcher) const {
    constexpr int64_t kKeysThatStayCached = 4 * kKeyTile;
    if (owed_.size() > kKeysThatStayCached) return;
    for_each_tile(
        [&](const TensorRows& gradient, Matrix<Real>, Real) { prefetcher.request(gradient); });
  }

 private:
  Matrix<Real> at(const Side& side, int64_t head, int64_t key) const {
    const TensorView& sums = side.sums;
    if (plan_.parts == 1) {
      return {sums.at<Real>(0, (head - first_head_) / side.heads_per_kv_head, key),
              sums.row_stride};
    }
    const Slot slot = sequence_.slot(key);
    return {sums.at<Real>(slot.batch, head / side.heads_per_kv_head, slot.row), sums.row_stride};
  }

  // Calls visit(gradient's rows, their sums, the scale still to apply) for the key tiles of the
  // selected part.
  template <class Visit>
  void for_each_tile(Visit visit) const {
    for (const Side* side : {&key_, &value_}) {
      const int64_t step = side->heads_per_kv_head;
      for (int64_t head = first_head_; head < first_head_ + plan_.family_heads; head += step) {
        for (int64_t n = 0; part_.deal(n) * kKeyTile < sequence_.keys; ++n) {
          const Range keys = owed_.tile(part_.deal(n), kKeyTile);
          if (keys.empty()) continue;
          visit(TensorRows{side->gradient, sequence_.key_batch, head / step,
                           keys.shifted(sequence_.first_key), side->dim},
                at(*side, head, keys.begin), side->scale);
        }
      }
    }
  }

  const BackwardPlan& plan_;
  bool skips_unseen_keys_;
  Side key_, value_;
  Sequence sequence_;
  int64_t first_head_ = 0;
  Part part_;
  Range owed_;  // The keys whose gradients must be written.
};

// Adds a patch of dS to the mask's gradient. Strides of zero do the summing for a broadcast mask.
template <class Real>
void add_to_mask_gradient(const TensorView& gradient, Matrix<Real> grad_scores,
                          const Sequence& sequence, const Patch& patch) {
  const Matrix<Real> sums{gradient.at<Real>(sequence.index, patch.head), gradient.row_stride};
  const bool per_key = gradient.column_stride != 0;
  for_each_square<Real>(patch, [&](Range rows, Range keys) {
    Vector<Real> square[kLanes<Real>];
    load_transposed<Real>(
        square, grad_scores.from(keys.begin - patch.keys.begin, rows.begin - patch.rows.begin), 1,
        keys.size(), kLanes<Real>);
    SDPA_UNROLL for (int row = 0; row < kLanes<Real>; ++row) {
      if (row >= rows.size()) break;
      if (per_key) {
        Real* sum = sums[rows.begin + row] + keys.begin;
        store_some(sum, load_some<Real>(sum, 1, keys.size()) + square[row], keys.size());
      } else {
        *sums[rows.begin + row] += sum_lanes(square[row]);
      }
    }
  });
}

// Adds a patch of dS to its rows' shares of their ALiBi slope's gradient.
template <class Real>
void add_to_slope_terms(const TensorView& terms, Matrix<Real> grad_scores, const Sequence& sequence,
                        const Patch& patch) {
  Real* sums = query_rows(terms, sequence, patch.head, patch.rows, 1).as<Real>().data;
  const int64_t corner = patch.rows.begin + sequence.diagonal - patch.keys.begin;
  for (int64_t lane = 0; lane < patch.rows.size(); lane += kLanes<Real>) {
    Vector<Real> sum{};
    for (int64_t key = 0; key < patch.keys.size(); ++key) {
      sum += Alibi::distances<Real>(corner + lane - key) * load(grad_scores[key] + lane);
    }
    const int64_t rows = patch.rows.size() - lane;
    store_some(sums + lane, load_some<Real>(sums + lane, 1, rows) - sum, rows);
  }
}

}  // namespace sdpa::cpu::SDPA_ISA
