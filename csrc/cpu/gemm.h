// The one matrix product behind the tiled kernels.
//
// A tile of the result stays in registers while the depth goes by. At each step it loads a few
// vectors of the right operand, and broadcasts single elements of the left one. So only the right
// operand and the result need whole vectors; the left has any size and may be transposed for free.
#pragma once

#include "cpu/prefetcher.h"

namespace sdpa::cpu::SDPA_ISA {

enum class Left { kRowMajor, kTransposed };

// How a product joins its result.
template <class Real>
struct Update {
  static Update overwrite(Real scale = 1) { return {false, nullptr, scale}; }

  // The result's columns are first multiplied by their scales, if given.
  static Update add(const Real* column_scales = nullptr) { return {true, column_scales, 1}; }

  bool accumulate;
  const Real* column_scales;
  Real scale;
};

template <class Real, class Word>
struct Product {
  Matrix<Real> result;  // rows x columns
  Matrix<Word> left;    // rows x depth, or its transpose
  Matrix<Word> right;   // depth x columns
  int64_t rows, columns, depth;
  Update<Real> update;
};

template <class Reals>
SDPA_INLINE Reals multiply_add(Reals a, Reals b, Reals sum) {
  return a * b + sum;
}

// The old result joins last: a long sum then rounds like a sum of short ones.
template <class Real, class Word, int kRows, int kVectors>
SDPA_INLINE void write_sums(const Product<Real, Word>& product,
                            const Vector<Real> (&sums)[kRows][kVectors], int64_t first_row,
                            int64_t first_column, int64_t rows = kRows) {
  const Update<Real>& update = product.update;
  const Matrix<Real> result = product.result.from(first_row, first_column);
  const auto write = [&](auto combine) SDPA_INLINED {
    Real* line = result.data;
    SDPA_UNROLL for (int row = 0; row < rows; ++row, line += result.stride) {
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
        Real* place = line + v * kLanes<Real>;
        store(place, combine(sums[row][v], place, v));
      }
    }
  };
  if (update.column_scales) {
    Vector<Real> scales[kVectors];
    SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = load(update.column_scales + first_column + v * kLanes<Real>);
    }
    write([&](Vector<Real> sum, const Real* old, int v) { return load(old) * scales[v] + sum; });
  } else if (update.accumulate) {
    write([](Vector<Real> sum, const Real* old, int) { return load(old) + sum; });
  } else if (update.scale != 1) {
    write([scale = update.scale](Vector<Real> sum, const Real*, int) { return sum * scale; });
  } else {
    write([](Vector<Real> sum, const Real*, int) { return sum; });
  }
}

// Not inlined: in a loop, GCC hoists the result's addresses into vector registers and spills.
template <Left kLeft, int kRows, int kVectors, class Real, class Word>
__attribute__((noinline)) void multiply_register_tile(const Product<Real, Word>& product,
                                                      int64_t first_row, int64_t first_column) {
  const int64_t row_step = kLeft == Left::kRowMajor ? product.left.stride : 1;
  const int64_t depth_step = kLeft == Left::kRowMajor ? 1 : product.left.stride;
  const Word* left = product.left.data + first_row * row_step;
  const Word* right = product.right.data + first_column;

  Vector<Real> sums[kRows][kVectors] = {};
  SDPA_UNROLL_BY(2) for (int64_t step = 0; step < product.depth; ++step) {
    Vector<Word> columns[kVectors];
    SDPA_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes<Word>);
    SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
      const Vector<Word> factor = splat(left[row * row_step]);
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
          multiply_add(factor, columns[v], sums[row][v]);
    }
    left += depth_step;
    right += product.right.stride;
  }
  write_sums(product, sums, first_row, first_column);
}

// The rows from first_row on, of a panel kVectors wide: tiles of kRows, then ever shorter ones.
template <Left kLeft, int kRows, int kVectors, class Product>
void multiply_panel(const Product& product, int64_t first_row, int64_t first_column,
                    Prefetcher& prefetcher) {
  for (; first_row + kRows <= product.rows; first_row += kRows) {
    // Eight rows go as four and four, since a tile of two waits for its own sums.
    if (kRows == 6 && product.rows - first_row == 8) break;
    prefetcher.keep_pace(product.depth);
    multiply_register_tile<kLeft, kRows, kVectors>(product, first_row, first_column);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewerRows = kRows > 4 ? 4 : kRows / 2;
    if (first_row < product.rows) {
      multiply_panel<kLeft, kFewerRows, kVectors>(product, first_row, first_column, prefetcher);
    }
  }
}

template <Left kLeft, int kVectors = kRegisterTileVectors, class Product>
SDPA_INLINE void multiply_panel_of(int64_t vectors, const Product& product, int64_t column,
                                   Prefetcher& prefetcher) {
  if (vectors == kVectors) {
    multiply_panel<kLeft, register_tile_rows(kVectors), kVectors>(product, 0, column, prefetcher);
  } else if constexpr (kVectors > 1) {
    multiply_panel_of<kLeft, kVectors - 1>(vectors, product, column, prefetcher);
  }
}

// Columns are rounded up to whole vectors.
template <Left kLeft, class Real, class Word>
void multiply(const Product<Real, Word>& product, Prefetcher& prefetcher) {
  const int64_t vectors = ceil_div(product.columns, kLanes<Real>);
  for (int64_t done = 0; done < vectors;) {
    // Five vectors go as three and two, since a panel of one is bound by its loads.
    const int64_t remaining = vectors - done;
    const int64_t width = remaining == kRegisterTileVectors + 1
                              ? ceil_div(remaining, 2)
                              : smaller(remaining, kRegisterTileVectors);
    multiply_panel_of<kLeft>(width, product, done * kLanes<Real>, prefetcher);
    done += width;
  }
}

// For paired_products.h, where the ISA has a multiply_add of pairs.
template <class Word>
struct VectorPairMultiplier {
  static constexpr int64_t kDepthStep = 1;
  static constexpr int64_t kSpareRows = 0;
  struct Session {};

  static void run(const Product<float, Word>& product, Prefetcher& prefetcher) {
    multiply<Left::kRowMajor>(product, prefetcher);
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
