// The products of keys_in_place.h for many folded rows, as when 128 heads share their keys. The
// arithmetic is then the limit, so keys and values are packed for gemm.h.
#pragma once

#include "cpu/gemm.h"
#include "cpu/tiling.h"

namespace sdpa::cpu::SDPA_ISA {

// Up to a key tile of keys or values.
template <class Real>
struct PackedKeys {
  PackedKeys(int64_t capacity, int64_t dim, Uses uses)
      : dim(dim),
        transposed(Buffer<Real>::for_column_walks(uses.dot ? dim : 0, capacity + kLanes<Real>)),
        row_major(Buffer<Real>::for_column_walks(uses.sum ? capacity : 0, dim)) {}

  // The products will advance `upcoming`.
  void pack(const KeyRows& from, Prefetcher& upcoming) {
    prefetcher = &upcoming;
    count = from.keys.size();
    if (row_major.data) pack_keys<Real>(row_major, from);
    if (transposed.data) pack_keys_transposed<Real>(transposed, from);
  }

  int64_t dim, count = 0;
  Buffer<Real> transposed, row_major;
  Prefetcher* prefetcher = nullptr;
};

template <class Real>
void dot(Matrix<Real> scores, Matrix<Real> queries, int64_t rows, const PackedKeys<Real>& keys) {
  for (int64_t d = 0; d == 0 || d < keys.dim; d += kStretch) {
    multiply<Left::kRowMajor, Real, Real>(
        {scores, queries.from(0, d), keys.transposed.from(d), rows, keys.count,
         smaller(kStretch, keys.dim - d), d == 0 ? Update<Real>::overwrite() : Update<Real>::add()},
        *keys.prefetcher);
  }
}

template <class Real>
void sum_over_keys(Matrix<Real> sums, Matrix<Real> weights, const Real* rescale, int64_t rows,
                   const PackedKeys<Real>& values) {
  for (int64_t row = 0; row < rows; ++row) {
    if (rescale[row] == 1) continue;  // As nearly always, once a row has met its maximum.
    for (int64_t d = 0; d < values.dim; d += kLanes<Real>) {
      store(sums[row] + d, load(sums[row] + d) * rescale[row]);
    }
  }
  multiply<Left::kRowMajor, Real, Real>(
      {sums, weights, values.row_major, rows, values.dim, values.count, Update<Real>::add()},
      *values.prefetcher);
}

// Of two rows. It rounds as `dot` does.
template <class Real>
Real dot_in_order(const Real* a, const Real* b, int64_t dim) {
  Real sum = 0;
  for (int64_t first = 0; first < dim; first += kStretch) {
    Real stretch = 0;
    for (int64_t d = first; d < smaller(first + kStretch, dim); ++d) {
      stretch = multiply_add(a[d], b[d], stretch);
    }
    sum += stretch;
  }
  return sum;
}

}  // namespace sdpa::cpu::SDPA_ISA
