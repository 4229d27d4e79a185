// The decode kernel's two products. Each key and value is used only a few times, so they are read
// where they lie, in their own dtype, with vectors along the head dim. Memory is the limit: each
// product prefetches what the other will read next.
#pragma once

#include "cpu/packing.h"
#include "cpu/tiling.h"

namespace sdpa::cpu::SDPA_ISA {

// The addresses of a tile's keys or values, which hide any paging.
template <class Element>
struct RowsInPlace {
  using Real = Accumulator<Element>;

  RowsInPlace(const TensorView& tensor, int64_t dim)
      : tensor(tensor),
        dim(dim),
        whole_vectors(tensor.column_stride == 1 ? dim / kLanes<Real> : 0),
        prefetch_bytes(tensor.column_stride == 1 ? dim * sizeof(Element) : 0) {}

  void locate(const Sequence& sequence, int64_t head, Range keys) {
    count = 0;
    KeyRows{tensor, sequence, head, keys, dim}.for_each_run([&](const TensorRows& run, int64_t) {
      const Matrix<Element> source = run.as<Element>();
      for (int64_t row = 0; row < run.rows.size(); ++row) rows[count++] = source[row];
    });
    // Scoring takes whole vectors of keys, and must not read a slot outside the range.
    for (int64_t key = count; key % kLanes<Real>; ++key) rows[key] = rows[count - 1];
  }

  SDPA_INLINE Vector<Real> load_ragged(int64_t key, int64_t column) const {
    const int64_t stride = tensor.column_stride;
    return load_some<Real>(rows[key] + column * stride, stride, dim - column);
  }

  SDPA_INLINE void prefetch(int64_t key) const {
    if (key >= count) return;
    const char* row = reinterpret_cast<const char*>(rows[key]);
    for (int64_t byte = 0; byte < prefetch_bytes; byte += kCacheLine)
      __builtin_prefetch(row + byte, 0, 2);
  }

  const TensorView& tensor;
  const int64_t dim, whole_vectors, prefetch_bytes;
  int64_t count = 0;
  const Element* rows[kDecodeKeyTile];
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
                                     const RowsInPlace<Element>& keys, int64_t first_key) {
  constexpr int kWidth = kLanes<Real>, kKeys = kWidth / kRows, kKeysAtOnce = smaller(kKeys, 4);
  Vector<Real> sums[kWidth] = {};
  SDPA_UNROLL for (int batch = 0; batch < kKeys; batch += kKeysAtOnce) {
    const auto add_products = [&](int64_t column, auto load_key) __attribute__((always_inline)) {
      Vector<Real> query[kRows];
      SDPA_UNROLL for (int row = 0; row < kRows; ++row) query[row] = load(queries[row] + column);
      SDPA_UNROLL for (int key = batch; key < batch + kKeysAtOnce; ++key) {
        const Vector<Real> part = load_key(first_key + key);
        SDPA_UNROLL for (int row = 0; row < kRows; ++row) sums[row * kKeys + key] +=
            query[row] * part;
      }
    };
    int64_t column = 0;
    for (; column < keys.whole_vectors * kWidth; column += kWidth) {
      add_products(column, [&](int64_t key) { return load(keys.rows[key] + column); });
    }
    for (; __builtin_expect(column < keys.dim, false); column += kWidth) {
      add_products(column, [&](int64_t key) { return keys.load_ragged(key, column); });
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
void score_in_place(Matrix<Real> scores, Matrix<Real> queries, int64_t rows,
                    const RowsInPlace<Element>& keys, const RowsInPlace<Element>& upcoming) {
  for (int64_t first = 0; first < keys.count; first += kLanes<Real>) {
    for_each_row_tile<Real>(rows, [&](auto size, int64_t row) {
      constexpr int kKeys = kLanes<Real> / size;
      for (int64_t key = first; key < first + kLanes<Real>; key += kKeys) {
        for (int i = 0; row == 0 && i < kKeys; ++i) upcoming.prefetch(key + i);
        score_register_tile<size>(scores.from(row), queries.from(row), keys, key);
      }
    });
  }
}

// output[row] = output[row] * rescale[row] + sum over keys of weights[row][key] * values[key]
template <class Element>
struct WeightedSum {
  using Real = Accumulator<Element>;

  void run(int64_t rows) {
    for_each_row_tile<Real>(rows, [&](auto size, int64_t row) {
      panels<size, smaller(8, 4 * kRegisterTileVectors / size)>(row, 0);
    });
  }

  Matrix<Real> output, weights;
  const Real* rescale;
  const RowsInPlace<Element>& values;
  const RowsInPlace<Element>& upcoming;

 private:
  // The columns from `vector` on: panels of kVectors, then ever narrower ones, then ragged ones.
  template <int kRows, int kVectors>
  void panels(int64_t row, int64_t vector) {
    for (; vector + kVectors <= values.whole_vectors; vector += kVectors) {
      panel<kRows, kVectors>(row, vector * kLanes<Real>, [this](int64_t key, int64_t column) {
        return load(values.rows[key] + column);
      });
    }
    if constexpr (kVectors > 1) {
      if (vector * kLanes<Real> < values.dim) panels<kRows, kVectors / 2>(row, vector);
    } else {
      for (; vector * kLanes<Real> < values.dim; ++vector) {
        panel<kRows, 1>(row, vector * kLanes<Real>, [this](int64_t key, int64_t column) {
          return values.load_ragged(key, column);
        });
      }
    }
  }

  template <int kRows, int kVectors, class Load>
  SDPA_INLINE void panel(int64_t first_row, int64_t column, Load load_value) {
    const bool prefetches = first_row == 0 && column == 0;
    Vector<Real> sums[kRows][kVectors] = {};
    for (int64_t key = 0; key < values.count; ++key) {
      if (prefetches) upcoming.prefetch(key);
      Vector<Real> value[kVectors];
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) value[v] =
          load_value(key, column + v * kLanes<Real>);
      SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
        const Vector<Real> weight = splat(weights[first_row + row][key]);
        SDPA_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += weight * value[v];
      }
    }
    SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) {
        Real* place = output[first_row + row] + column + v * kLanes<Real>;
        store(place, load(place) * rescale[first_row + row] + sums[row][v]);
      }
    }
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
