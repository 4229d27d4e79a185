// The three kinds of product in the tiled kernels, and the packed operands that they take.
//
//   dot            keys x rows  =  keys . rows, over the head dim         S, dP
//   sum_over_keys  dim x rows  +=  keys' x weights                        O, dQ
//   sum_over_rows  keys x dim  +=  weights x rows                         dV, dK
//
// The first two take a patch within one panel.
//
// Here operands are widened to float or double. paired_products.h keeps them in bfloat16.
#pragma once

#include "cpu/gemm.h"
#include "cpu/patch.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class Products {
 public:
  static constexpr bool kRoundsWeights = false;

  // What a thread holds while it multiplies.
  struct Session {};

  // A query tile's rows of Q or dO.
  struct Rows {
    Rows(int64_t dim, Uses uses)
        : dim(dim),
          transposed(dim),
          row_major(Buffer<Real>::for_column_walks(uses.sum ? kQueryTile : 0, dim)) {}

    // One element of each of a vector of rows, times the scale that they were packed with.
    Vector<Real> column(int64_t d, int64_t lane) const {
      return load(transposed.from(d, lane).data);
    }

    int64_t dim;
    Panels<Real> transposed;
    Buffer<Real> row_major;
  };

  // A key tile's rows of K or V.
  struct Keys {
    Keys(int64_t capacity, int64_t dim, Uses uses)
        : dim(dim), is_summed(uses.sum), storage(Buffer<Real>::for_column_walks(capacity, dim)) {}

    Matrix<Real> of(const Patch& patch) const {
      return row_major.from(patch.keys.begin - first_key);
    }

    int64_t dim, first_key = 0;
    bool is_summed;
    Buffer<Real> storage;
    Matrix<Real> row_major;
  };

  explicit Products(const ForwardParams&) {}

  // The scale applies to `dot` alone.
  void pack(Rows& to, const TensorRows& from, Real scale = 1) {
    pack_transposed<Real>(to.transposed, from, scale);
    if (to.row_major.data) pack_row_major<Real>(to.row_major, from);
  }

  // For a block of this many rows.
  void pack(Keys& to, const KeyRows& from, int64_t rows) {
    to.first_key = from.keys.begin;
    to.row_major = to.storage;
    const bool is_one_run = from.sequence.run_length(from.keys.begin) >= from.keys.size();
    if (!(is_one_run && reads_in_place(to, from.tensor, rows)))
      return pack_keys(to.row_major, from);
    from.for_each_run([&](const TensorRows& run, int64_t) { to.row_major = run.as<Real>(); });
  }

  void dot(Matrix<Real> result, const Keys& keys, const Rows& rows, const Patch& patch,
           int64_t stretch = kStretch, bool adds = false) {
    for (int64_t d = 0; d == 0 || d < keys.dim; d += stretch) {
      multiply<Left::kRowMajor, Real, Real>(
          {result, keys.of(patch).from(0, d), rows.transposed.from(d, patch.first_lane()),
           patch.keys.size(), patch.rows.size(), smaller(stretch, keys.dim - d),
           d == 0 && !adds ? Update<Real>::overwrite() : Update<Real>::add()},
          prefetcher);
    }
  }

  // A term of the product rule. It is zero if its tangent is null.
  struct Term {
    const TensorView& tangent;
    const Keys& keys;
    const Rows& rows;
  };

  void dot_sum(Matrix<Real> result, const Patch& patch, std::initializer_list<Term> terms) {
    bool has_begun = false;
    for (const Term& term : terms) {
      if (term.tangent)
        dot(result, term.keys, term.rows, patch, kStretch, std::exchange(has_begun, true));
    }
    if (has_begun) return;
    for_each_vector<Real>(
        patch, [=](int64_t key, int64_t lane) { store(result[key] + lane, Vector<Real>{}); });
  }

  // Each row's earlier sum is first multiplied by its `rescale`, if given.
  void sum_over_keys(const Panels<Real>& sums, const Keys& keys, Matrix<Real> weights,
                     const Patch& patch, const Real* rescale = nullptr) {
    multiply<Left::kTransposed, Real, Real>(
        {sums.from(0, patch.first_lane()), keys.of(patch), weights, keys.dim, patch.rows.size(),
         patch.keys.size(), Update<Real>::add(rescale)},
        prefetcher);
  }

  void sum_over_rows(Matrix<Real> sums, Matrix<Real> weights, const Rows& rows,
                     const Patch& patch) {
    multiply<Left::kRowMajor, Real, Real>(
        {sums, weights, rows.row_major.from(patch.first_lane()), patch.keys.size(), rows.dim,
         patch.rows.size(), Update<Real>::add()},
        prefetcher);
  }

  Prefetcher prefetcher;

 private:
  // Keys with gaps between them crowd into few sets of the cache, and so do the columns that a sum
  // walks down. A copy cures both, and pays once enough rows share it.
  static bool reads_in_place(const Keys& keys, const TensorView& tensor, int64_t rows) {
    if (element_bytes(tensor.dtype) != sizeof(Real) || tensor.column_stride != 1) return false;
    const bool has_gaps = tensor.row_stride != keys.dim;
    if (has_gaps) return !keys.is_summed && rows <= kQueryTile;
    return !keys.is_summed || rows <= 3 * kQueryTile;
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
