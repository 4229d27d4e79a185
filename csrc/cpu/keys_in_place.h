// The decode kernels' two products for a handful of rows. Each key and value is used only a few
// times, so they are read where they lie, in their own dtype, with vectors along the head dim.
//
// Memory is the limit, and stays busy only if asked at an even pace. So the products alternate in
// short steps, and each prefetches for the next step as it goes.
#pragma once

#include "cpu/packing.h"
#include "cpu/tiling.h"

namespace sdpa::cpu::SDPA_ISA {

// One step's keys or values, by address, which hides any paging. The next step's follow them.
template <class Element>
struct RowsInPlace {
  using Real = Accumulator<Element>;

  SDPA_INLINE Vector<Real> load_whole(int64_t key, int64_t column) const {
    __builtin_prefetch(rows[key + kDecodeStep] + column);
    return load(rows[key] + column);
  }

  SDPA_INLINE Vector<Real> load_ragged(int64_t key, int64_t column) const {
    return load_some<Real>(rows[key] + column * stride, stride, dim - column);
  }

  const Element* const* rows;
  int64_t count, dim, stride;
  int64_t whole_columns;  // Those that come in whole vectors of adjacent elements.
};

template <class Element>
class TileInPlace {
  static_assert(kDecodeStep % kLanes<Accumulator<Element>> == 0);

 public:
  // Rows past the tile's end are only prefetched, or scored and then hidden.
  TileInPlace(const KeyRows& tile, Range upcoming) : tensor_(tile.tensor), dim_(tile.columns) {
    int64_t count = 0;
    const auto add = [&](const TensorRows& run, int64_t) {
      const Matrix<Element> source = run.as<Element>();
      for (int64_t row = 0; row < run.rows.size(); ++row) rows_[count + row] = source[row];
      count += run.rows.size();
    };
    tile.for_each_run(add);
    KeyRows ahead = tile;
    ahead.keys = upcoming.intersect({0, upcoming.begin + kDecodeStep});
    ahead.for_each_run(add);
    std::fill(rows_ + count, rows_ + round_up(tile.keys.size(), kDecodeStep) + kDecodeStep,
              rows_[count - 1]);
  }

  RowsInPlace<Element> step(Range places) const {
    constexpr int kWidth = kLanes<Accumulator<Element>>;
    const int64_t stride = tensor_.column_stride;
    return {rows_ + places.begin, places.size(), dim_, stride,
            stride == 1 ? dim_ / kWidth * kWidth : 0};
  }

 private:
  const TensorView& tensor_;
  int64_t dim_;
  const Element* rows_[kDecodeKeyTile + kDecodeStep];
};

template <class Real>
constexpr int kDecodeRowTile = smaller(4, kLanes<Real>);

// Calls visit(std::integral_constant<int, size>, first row) for tiles that cover the rows. The last
// may overshoot, up to a multiple of kDecodeRowTile.
template <class Real, class Visit>
SDPA_INLINE void for_each_row_tile(int64_t rows, Visit visit) {
  for (int64_t row = 0; row < rows; row += kDecodeRowTile<Real>) {
    if (rows - row > 2) {
      visit(std::integral_constant<int, kDecodeRowTile<Real>>{}, row);
    } else if (rows - row == 2) {
      visit(std::integral_constant<int, 2>{}, row);
    } else {
      visit(std::integral_constant<int, 1>{}, row);
    }
  }
}

// kLanes dot products, of kRows queries with kLanes / kRows keys, summed across lanes together.
template <int kRows, class Real, class Element>
SDPA_INLINE void score_register_tile(Matrix<Real> scores, Matrix<Real> queries,
                                     const RowsInPlace<Element> keys, int64_t first_key) {
  constexpr int kWidth = kLanes<Real>, kKeys = kWidth / kRows, kKeysAtOnce = smaller(kKeys, 4);
  Vector<Real> sums[kWidth] = {};
  SDPA_UNROLL for (int batch = 0; batch < kKeys; batch += kKeysAtOnce) {
    const auto add_products = [&](Range columns, auto load_key) SDPA_INLINED {
      for (int64_t column = columns.begin; column < columns.end; column += kWidth) {
        Vector<Real> query[kRows];
        SDPA_UNROLL for (int row = 0; row < kRows; ++row) query[row] = load(queries[row] + column);
        SDPA_UNROLL for (int key = batch; key < batch + kKeysAtOnce; ++key) {
          const Vector<Real> part = load_key(first_key + key, column);
          SDPA_UNROLL for (int row = 0; row < kRows; ++row) sums[row * kKeys + key] +=
              query[row] * part;
        }
      }
    };

    add_products({0, keys.whole_columns},
                 [&](int64_t key, int64_t column) { return keys.load_whole(key, column); });
    if (__builtin_expect(keys.whole_columns < keys.dim, false)) {
      add_products({keys.whole_columns, keys.dim},
                   [&](int64_t key, int64_t column) { return keys.load_ragged(key, column); });
    }
  }
  Real totals[kWidth];
  store(totals, sum_each(sums));
  SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
    std::memcpy(scores[row] + first_key, totals + row * kKeys, kKeys * sizeof(Real));
  }
}

// scores[row][key] = queries[row] . keys[key], for keys up to a multiple of kLanes.
template <class Real, class Element>
void dot(Matrix<Real> scores, Matrix<Real> queries, int64_t rows,
         const RowsInPlace<Element>& keys) {
  const int64_t count = round_up(keys.count, kLanes<Real>);
  for_each_row_tile<Real>(rows, [&](auto size, int64_t row) {
    for (int64_t key = 0; key < count; key += kLanes<Real> / size) {
      score_register_tile<size>(scores.from(row), queries.from(row), keys, key);
    }
  });
}

// output[row] = output[row] * rescale[row] + sum over keys of weights[row][key] * values[key]
template <class Element>
struct WeightedSum {
  using Real = Accumulator<Element>;

  void run(int64_t rows) const {
    for_each_row_tile<Real>(rows, [&](auto size, int64_t row) {
      panels<size, smaller(8, 4 * kRegisterTileVectors / size)>(row, 0);
    });
  }

  Matrix<Real> output, weights;
  const Real* rescale;
  RowsInPlace<Element> values;

 private:
  // The columns from `column` on: panels of kVectors, then ever narrower ones, then ragged ones.
  template <int kRows, int kVectors>
  void panels(int64_t row, int64_t column) const {
    constexpr int kStep = kVectors * kLanes<Real>;
    for (; column + kStep <= values.whole_columns; column += kStep)
      panel<kRows, kVectors, true>(row, column);
    if constexpr (kVectors > 1) {
      if (column < values.dim) panels<kRows, kVectors / 2>(row, column);
    } else {
      for (; column < values.dim; column += kStep) panel<kRows, 1, false>(row, column);
    }
  }

  template <int kRows, int kVectors, bool kWhole>
  __attribute__((noinline)) void panel(int64_t first_row, int64_t column) const {
    const RowsInPlace<Element> values = this->values;
    Vector<Real> sums[kRows][kVectors] = {};
    for (int64_t key = 0; key < values.count; ++key) {
      Vector<Real> value[kVectors];
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = column + v * kLanes<Real>;
        value[v] = kWhole ? values.load_whole(key, at) : values.load_ragged(key, at);
      }
      SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
        const Vector<Real> weight = splat(weights[first_row + row][key]);
        SDPA_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += weight * value[v];
      }
    }
    SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
      Real* line = output[first_row + row] + column;
      const Real factor = rescale[first_row + row];
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(line + v * kLanes<Real>, load(line + v * kLanes<Real>) * factor + sums[row][v]);
      }
    }
  }
};

template <class Real, class Element>
void sum_over_keys(Matrix<Real> sums, Matrix<Real> weights, const Real* rescale, int64_t rows,
                   const RowsInPlace<Element>& values) {
  WeightedSum<Element>{sums, weights, rescale, values}.run(rows);
}

// Of two rows that are padded with zeros. It rounds as `dot` does.
template <class Real>
Real dot_by_lanes(const Real* a, const Real* b, int64_t dim) {
  Vector<Real> sums{};
  for (int64_t d = 0; d < dim; d += kLanes<Real>) sums += load(a + d) * load(b + d);
  return sum_lanes(sums);
}

}  // namespace sdpa::cpu::SDPA_ISA
