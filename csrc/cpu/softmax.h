// Online softmax: a row's running maximum, and its running sum of exp(score - maximum).
#pragma once

#include "common/params.h"
#include "cpu/panels.h"
#include "cpu/simd/math.h"

namespace sdpa::cpu::SDPA_ISA {

// An error in row_sum is common to a whole row, so it does not average out. Parts of this many keys
// round less than one long sum.
constexpr int64_t kRowSumPart = 16;

// What to subtract from a row's scores. While all are hidden, -inf - -inf would make a NaN.
template <class Reals>
SDPA_INLINE Reals exponent_shift(Reals row_max) {
  return row_max == -kInfinity<LaneOf<Reals>> ? Reals{} : row_max;
}

// 1 / row_sum, but zero for a row that saw nothing.
template <class Reals>
SDPA_INLINE Reals inverse_sum(Reals row_sum) {
  return row_sum == 0 ? Reals{} : 1 / row_sum;
}

// Turns a panel's scores into weights, once its rows' maxima and sums are final.
template <class Real>
class FinalSoftmax {
 public:
  SDPA_INLINE FinalSoftmax(const Real* row_max, const Real* row_sum, int64_t rows) {
    for (int64_t row = 0; row < rows; row += kLanes<Real>) {
      store(shift_ + row, exponent_shift(load(row_max + row)));
      store(normalizer_ + row, inverse_sum(load(row_sum + row)));
    }
  }

  SDPA_INLINE Vector<Real> weigh(Vector<Real> scores, int64_t row) const {
    return exp(scores - load(shift_ + row)) * load(normalizer_ + row);
  }

 private:
  alignas(kCacheLine) Real shift_[kPanelRows<Real>], normalizer_[kPanelRows<Real>];
};

// A row starts out having seen its head's sink, if there is one.
template <class Real>
struct FirstLogit {
  FirstLogit(const ForwardParams& params, int64_t head) {
    if (!params.sinks) return;
    row_max = *params.sinks.at<Real>(0, head);
    row_sum = exp(row_max - exponent_shift(splat(row_max)))[0];
  }

  Real row_max = -kInfinity<Real>;
  Real row_sum = 0;
};

template <int kVectors, class Real>
SDPA_INLINE void update_softmax_lanes(Matrix<Real> scores, int64_t keys, Real* row_max,
                                      Real* row_sum, Real* rescale) {
  constexpr int kWidth = kLanes<Real>;
  Vector<Real> new_max[kVectors], other_max[kVectors], shift[kVectors], sum[kVectors] = {};
  SDPA_UNROLL for (int v = 0; v < kVectors; ++v) other_max[v] = new_max[v] =
      load(row_max + v * kWidth);
  // From both ends at once, which halves the chain of latencies.
  for (int64_t key = 0, last = keys - 1; key <= last; ++key, --last) {
    SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
      new_max[v] = max(load(scores[key] + v * kWidth), new_max[v]);
      other_max[v] = max(load(scores[last] + v * kWidth), other_max[v]);
    }
  }
  SDPA_UNROLL for (int v = 0; v < kVectors; ++v) new_max[v] = max(other_max[v], new_max[v]);
  SDPA_UNROLL for (int v = 0; v < kVectors; ++v) shift[v] = exponent_shift(new_max[v]);
  for (int64_t first = 0; first < keys; first += kRowSumPart) {
    Vector<Real> part[kVectors] = {};
    for (int64_t key = first, end = smaller(first + kRowSumPart, keys); key < end; ++key) {
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vector<Real> weight = exp(load(scores[key] + v * kWidth) - shift[v]);
        store(scores[key] + v * kWidth, weight);
        part[v] += weight;
      }
    }
    SDPA_UNROLL for (int v = 0; v < kVectors; ++v) sum[v] += part[v];
  }
  SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Vector<Real> factor = exp(load(row_max + v * kWidth) - shift[v]);
    store(rescale + v * kWidth, factor);
    store(row_max + v * kWidth, new_max[v]);
    store(row_sum + v * kWidth, load(row_sum + v * kWidth) * factor + sum[v]);
  }
}

// Turns scores[key][row] into weights relative to the new row_max, and gives the factor by which
// each row's earlier results must shrink. Several vectors at a time, to hide the latencies.
template <class Real, int kVectors = kRegisterTileVectors>
void update_softmax(Matrix<Real> scores, int64_t keys, int64_t rows, Real* row_max, Real* row_sum,
                    Real* rescale) {
  constexpr int kStep = kVectors * kLanes<Real>;
  int64_t row = 0;
  for (; row + kStep <= round_up(rows, kLanes<Real>); row += kStep) {
    update_softmax_lanes<kVectors>(scores.from(0, row), keys, row_max + row, row_sum + row,
                                   rescale + row);
  }
  if constexpr (kVectors > 1) {
    if (row >= rows) return;
    update_softmax<Real, kVectors / 2>(scores.from(0, row), keys, rows - row, row_max + row,
                                       row_sum + row, rescale + row);
  }
}

// The same for one row whose keys are the lanes, and whose sum is kept by lane. Returns the factor.
template <class Real>
SDPA_INLINE Real update_row_softmax(Real* scores, int64_t keys, Real& row_max, Real* lane_sums) {
  Vector<Real> highest = splat(row_max), sum = load(lane_sums);
  for (int64_t key = 0; key < keys; key += kLanes<Real>) highest = max(load(scores + key), highest);
  Real factor = 1;
  // Soon rarely taken, which lets the exponentials start before the maximum is known.
  if (const Real new_max = max_lane(highest); __builtin_expect(new_max > row_max, false)) {
    factor = exp(splat(row_max - new_max))[0];
    sum *= factor;
    row_max = new_max;
  }
  const Vector<Real> shift = exponent_shift(splat(row_max));
  for (int64_t key = 0; key < keys; key += kLanes<Real>) {
    const Vector<Real> weights = exp(load(scores + key) - shift);
    store(scores + key, weights);
    sum += weights;
  }
  store(lane_sums, sum);
  return factor;
}

}  // namespace sdpa::cpu::SDPA_ISA
