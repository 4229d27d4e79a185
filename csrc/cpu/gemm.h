// The one matrix product behind the tiled kernels.
//
// A tile of the result stays in registers while the depth goes by. At each step it loads a few
// vectors of the right operand, and broadcasts single elements of the left one. So only the right
// operand and the result need whole vectors; the left has any size and may be transposed for free.
#pragma once

#include "cpu/buffer.h"
#include "cpu/simd/vector.h"

namespace sdpa::cpu::SDPA_ISA {

enum class Left { kPlain, kTransposed };

// result = left x right, plus the old result if `accumulate`, whose columns may first be rescaled.
template <class Real>
struct Product {
  Matrix<Real> result;  // rows x columns
  Matrix<Real> left;    // rows x depth, or its transpose
  Matrix<Real> right;   // depth x columns
  int64_t rows, columns, depth;
  bool accumulate = false;
  const Real* column_scales = nullptr;
};

template <Left kLeft, int kRows, int kVectors, class Real>
SDPA_INLINE void multiply_register_tile(const Product<Real>& product, int64_t first_row,
                                        int64_t first_column) {
  constexpr int kWidth = kLanes<Real>;
  const int64_t row_step = kLeft == Left::kPlain ? product.left.stride : 1;
  const int64_t depth_step = kLeft == Left::kPlain ? 1 : product.left.stride;
  const Real* left = product.left.data + first_row * row_step;
  const Real* right = product.right.data + first_column;

  Vector<Real> sums[kRows][kVectors] = {};
  for (int64_t step = 0; step < product.depth; ++step) {
    Vector<Real> columns[kVectors];
    SDPA_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kWidth);
    SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
      const Vector<Real> factor = splat(left[row * row_step]);
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * columns[v];
    }
    left += depth_step;
    right += product.right.stride;
  }

  // The old result joins last: a long sum then rounds like a sum of short ones.
  const Matrix<Real> result = product.result.from(first_row, first_column);
  const auto write = [&](auto combine) __attribute__((always_inline)) {
    SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
        Real* place = result[row] + v * kWidth;
        store(place, combine(sums[row][v], place, v));
      }
    }
  };
  if (product.column_scales) {
    Vector<Real> scales[kVectors];
    SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = load(product.column_scales + first_column + v * kWidth);
    }
    write([&](Vector<Real> sum, const Real* old, int v) { return load(old) * scales[v] + sum; });
  } else if (product.accumulate) {
    write([](Vector<Real> sum, const Real* old, int) { return load(old) + sum; });
  } else {
    write([](Vector<Real> sum, const Real*, int) { return sum; });
  }
}

// The rows from first_row on, of a panel kVectors wide: tiles of kRows, then ever shorter ones.
template <Left kLeft, int kRows, int kVectors, class Real>
__attribute__((noinline)) void multiply_panel(const Product<Real>& shared, int64_t first_row,
                                              int64_t first_column) {
  const Product<Real> product = shared;  // A copy cannot alias the stores.
  for (; first_row + kRows <= product.rows; first_row += kRows) {
    multiply_register_tile<kLeft, kRows, kVectors>(product, first_row, first_column);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewerRows = kRows > 4 ? 4 : kRows / 2;
    if (first_row < product.rows) {
      multiply_panel<kLeft, kFewerRows, kVectors>(shared, first_row, first_column);
    }
  }
}

template <Left kLeft, int kVectors = kRegisterTileVectors, class Real>
SDPA_INLINE void multiply_panel_of(int64_t vectors, const Product<Real>& product, int64_t column) {
  if (vectors == kVectors) {
    multiply_panel<kLeft, register_tile_rows(kVectors), kVectors>(product, 0, column);
  } else if constexpr (kVectors > 1) {
    multiply_panel_of<kLeft, kVectors - 1>(vectors, product, column);
  }
}

// Columns are rounded up to whole vectors.
template <Left kLeft = Left::kPlain, class Real>
void multiply(const Product<Real>& product) {
  const int64_t vectors = ceil_div(product.columns, kLanes<Real>);
  for (int64_t done = 0; done < vectors;) {
    // Five vectors go as three and two, since a panel of one is bound by its loads.
    const int64_t remaining = vectors - done;
    const int64_t width = remaining == kRegisterTileVectors + 1
                              ? ceil_div(remaining, 2)
                              : smaller(remaining, kRegisterTileVectors);
    multiply_panel_of<kLeft>(width, product, done * kLanes<Real>);
    done += width;
  }
}

}  // namespace sdpa::cpu::SDPA_ISA
