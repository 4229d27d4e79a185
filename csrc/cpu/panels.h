// A query tile's rows, cut into panels: as many rows as one register tile has lanes.
//
// The products finish one panel before they touch the next. Its operands and scores then stay in
// the L1 cache while the keys stream past.
#pragma once

#include <algorithm>

#include "cpu/buffer.h"
#include "cpu/simd/vector.h"
#include "cpu/tiling.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
constexpr int64_t kPanelRows = kRegisterTileVectors * kLanes<Real>;

// A matrix of dim x rows. Each panel lies in one piece, so it spreads over all sets of the cache.
template <class Real>
class Panels {
  static constexpr int64_t kRows = kPanelRows<Real>;
  static_assert(kQueryTile % kRows == 0);

 public:
  explicit Panels(int64_t dim) : dim_(dim), storage_(kQueryTile / kRows * dim, kRows) {}

  // It reaches to the end of the lane's panel.
  Matrix<Real> from(int64_t d, uint64_t lane) const {
    return Matrix<Real>{storage_.data, kRows}.from(lane / kRows * dim_ + d, lane % kRows);
  }

  void clear(int64_t rows) const {
    std::fill(storage_.data, storage_[ceil_div(rows, kRows) * dim_], Real{0});
  }

 private:
  int64_t dim_;
  Buffer<Real> storage_;
};

}  // namespace sdpa::cpu::SDPA_ISA
