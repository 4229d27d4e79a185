// The decode kernels' two products for a handful of rows. Each key and value is used only a few
// times, so they are read where they lie, in their own dtype, with vectors along the head dim.
//
// Memory is the limit, and stays busy only if asked at an even pace. So the products alternate in
// short steps, and prefetch the next step as they go.
#pragma once

#include "cpu/packing.h"
#include "cpu/tiling.h"

namespace sdpa::cpu::SDPA_ISA {

// Where a vector fills a cache line, the most even pace is a prefetch with every load. With
// narrower vectors that would ask for each line several times, so register tiles take shares.
constexpr bool kLoadsPrefetch = kVectorBytes >= kCacheLine;

// The keys of a step, and so how far ahead its loads ask. Bytes go by too fast for the least step.
constexpr int64_t step_of_loads(int64_t element_bytes) {
  return element_bytes == 1 ? 4 * kLeastDecodeStep : kLeastDecodeStep;
}

// One step's keys or values, by address, which hides any paging. The next step's follow them.
template <class Element>
struct RowsInPlace {
  using Real = Accumulator<Element>;
  static constexpr int64_t kAhead = step_of_loads(sizeof(Element));

  // Asks for the next step's rows in order, a share at each call.
  class Lookahead {
   public:
    Lookahead(const RowsInPlace& step, int64_t calls)
        : next_(step.rows + step.count),
          row_bytes_(step.dim * sizeof(Element)),
          rows_(step.prefetches ? step.count : 0),
          calls_(calls) {
      if constexpr (kLoadsPrefetch) return;
      // One line of each page further on, so that its address is translated in good time.
      constexpr int64_t kPageBytes = 4096, kPagesAhead = 4;
      const char* far = reinterpret_cast<const char*>(*next_) + kPagesAhead * kPageBytes;
      for (int64_t at = 0; at < step.count * row_bytes_; at += kPageBytes)
        __builtin_prefetch(far + at);
    }

    SDPA_INLINE void advance() {
      if constexpr (kLoadsPrefetch) return;
      for (owed_ += rows_; owed_ >= calls_; owed_ -= calls_, ++next_) {
        const char* row = reinterpret_cast<const char*>(*next_);
        for (int64_t at = 0; at < row_bytes_; at += kCacheLine) __builtin_prefetch(row + at);
      }
    }

   private:
    const Element* const* next_;
    int64_t row_bytes_, rows_, calls_, owed_ = 0;
  };

  SDPA_INLINE Vector<Real> load_whole(int64_t key, int64_t column) const {
    if constexpr (kLoadsPrefetch) __builtin_prefetch(rows[key + kAhead] + column);
    return load(rows[key] + column);
  }

  // The last vector of a row, where that is not whole.
  SDPA_INLINE Vector<Real> load_ragged(int64_t key, int64_t column) const {
    if constexpr (kLoadsPrefetch) {
      // Such rows straddle cache lines, so the load may end in a line that no other begins in.
      const char* next = reinterpret_cast<const char*>(rows[key + kAhead] + column);
      __builtin_prefetch(next);
      __builtin_prefetch(next + PartialBytes::span((dim - column) * sizeof(Element)) - 1);
    }
    return load_first<Real>(rows[key] + column, dim - column);
  }

  // The scales of 8-bit rows stay out of the products: each multiplies a score, or a weight.
  void scale_columns(Matrix<Real> matrix, int64_t height) const {
    if constexpr (sizeof(Element) == 1) {
      for (int64_t key = 0; key < count; key += kLanes<Real>) {
        const Vector<Real> factors = load(scales + key);
        for (int64_t row = 0; row < height; ++row)
          store(matrix[row] + key, load(matrix[row] + key) * factors);
      }
    }
  }

  RowsInPlace part(Range places) const {
    return {rows + places.begin, scales + places.begin, places.size(), dim, prefetches};
  }

  const Element* const* rows;
  const float* scales;
  int64_t count, dim;
  bool prefetches;
};

template <class Element>
class TileInPlace {
 public:
  // Rows past the tile's end are only prefetched, or scored and then hidden.
  TileInPlace(const KeyRows& tile, Range upcoming, int64_t step, bool streams)
      : dim_(tile.columns) {
    // Rows that follow this closely are read at a pace that the hardware's prefetcher keeps.
    prefetches_ = !streams && (sizeof(Element) == 1 ||
                               tile.tensor.row_stride * int64_t{sizeof(Element)} >= 2 * kCacheLine);
    int64_t count = 0;
    const auto add = [&](const TensorRows& run, int64_t) {
      const Matrix<Element> source = run.as<Element>();
      const int64_t rows = run.rows.size();
      SDPA_UNROLL_BY(4) for (int64_t row = 0; row < rows; ++row) rows_[count + row] = source[row];
      count += rows;
    };
    tile.for_each_run(add);
    KeyRows ahead = tile;
    ahead.keys = upcoming.intersect({0, upcoming.begin + step});
    ahead.for_each_run(add);
    std::fill(rows_ + count, rows_ + round_up(tile.keys.size(), kLeastDecodeStep) + step,
              rows_[count - 1]);
    if constexpr (sizeof(Element) == 1) gather_scales(tile, upcoming);
  }

  RowsInPlace<Element> step(Range places) const {
    return RowsInPlace<Element>{rows_, scales_, 0, dim_, prefetches_}.part(places);
  }

 private:
  void gather_scales(KeyRows tile, Range upcoming) {
    tile.for_each_run([&](const TensorRows& run, int64_t place) {
      const Matrix<float> scales = tile.scales_of(run);
      const int64_t rows = run.rows.size();
      if (scales.stride == 1) return void(std::copy_n(scales.data, rows, scales_ + place));
      SDPA_UNROLL_BY(4)
      for (int64_t row = 0; row < rows; ++row) scales_[place + row] = *scales[row];
    });
    std::fill_n(scales_ + tile.keys.size(), kLeastDecodeStep, 0.0f);
    tile.keys = upcoming;
    tile.for_each_run([&](const TensorRows& run, int64_t) {
      const Matrix<float> scales = tile.scales_of(run);
      const int64_t in_a_line = larger(kCacheLine / sizeof(float) / larger(scales.stride, 1), 1);
      for (int64_t row = 0; row < run.rows.size(); row += in_a_line)
        __builtin_prefetch(scales[row], 0, 2);
    });
  }

  int64_t dim_;
  bool prefetches_;
  const Element* rows_[kDecodeKeyTile + kKeyTile];
  float scales_[kDecodeKeyTile + kLeastDecodeStep];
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
  constexpr int kWidth = kLanes<Real>, kKeys = kWidth / kRows;
  constexpr int kKeysAtOnce = smaller(kKeys, kLoadsPrefetch ? 4 : 8);
  Vector<Real> sums[kWidth] = {};
  SDPA_UNROLL for (int batch = 0; batch < kKeys; batch += kKeysAtOnce) {
    const auto add_products = [&](int64_t column, auto load_key) SDPA_INLINED {
      Vector<Real> query[kRows];
      SDPA_UNROLL for (int row = 0; row < kRows; ++row) query[row] = load(queries[row] + column);
      SDPA_UNROLL for (int key = batch; key < batch + kKeysAtOnce; ++key) {
        const Vector<Real> part = load_key(first_key + key);
        SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[row * kKeys + key] += query[row] * part;
        }
      }
    };
    int64_t column = 0;
    for (; column + kWidth <= keys.dim; column += kWidth) {
      add_products(column, [&](int64_t key) SDPA_INLINED { return keys.load_whole(key, column); });
    }
    if (column < keys.dim) {
      add_products(column, [&](int64_t key) SDPA_INLINED { return keys.load_ragged(key, column); });
    }
  }
  if constexpr (kRows == 1) return store(scores[0] + first_key, sum_each(sums));
  Real totals[kWidth];
  store(totals, sum_each(sums));
  SDPA_UNROLL for (int row = 0; row < kRows; ++row) {
    std::memcpy(scores[row] + first_key, totals + row * kKeys, kKeys * sizeof(Real));
  }
}

// scores[row][key] = queries[row] . keys[key], for keys up to a multiple of kLanes.
template <class Real, class Element>
void dot(Matrix<Real> scores, Matrix<Real> queries, int64_t rows, const RowsInPlace<Element> keys) {
  const int64_t count = round_up(keys.count, kLanes<Real>);
  typename RowsInPlace<Element>::Lookahead lookahead(keys, rows * count / kLanes<Real>);
  for_each_row_tile<Real>(rows, [&](auto size, int64_t row) SDPA_INLINED {
    for (int64_t key = 0; key < count; key += kLanes<Real> / size) {
      lookahead.advance();
      score_register_tile<size>(scores.from(row), queries.from(row), keys, key);
    }
  });
  keys.scale_columns(scores, rows);
}

// output[row] = output[row] * rescale[row] + sum over keys of weights[row][key] * values[key]
template <class Element>
struct WeightedSum {
  using Real = Accumulator<Element>;

  // A lone row takes a step of bytes in one or two register tiles, whose shares would be bursts.
  static constexpr bool kLoneRowAsksByKey = !kLoadsPrefetch && sizeof(Element) == 1;

  static constexpr int most_vectors(int rows) {
    return smaller(8, 4 * kRegisterTileVectors / rows);
  }

  void run(int64_t rows) const {
    const int64_t vectors = ceil_div(values.dim, kLanes<Real>);
    int64_t tiles = 0;
    for_each_row_tile<Real>(
        rows, [&](auto size, int64_t) { tiles += ceil_div(vectors, most_vectors(size)); });
    typename RowsInPlace<Element>::Lookahead lookahead(values, tiles);
    for_each_row_tile<Real>(rows, [&](auto size, int64_t row) SDPA_INLINED {
      for (int64_t done = 0; done < vectors; done += most_vectors(size)) {
        if (rows > 1 || !kLoneRowAsksByKey) lookahead.advance();
        register_tile_of<size, most_vectors(size)>(vectors - done, row, done * kLanes<Real>);
      }
    });
  }

  Matrix<Real> output, weights;
  const Real* rescale;
  RowsInPlace<Element> values;

 private:
  template <int kRows, int kVectors>
  SDPA_INLINE void register_tile_of(int64_t vectors, int64_t row, int64_t column) const {
    if (column + kVectors * kLanes<Real> <= values.dim) {
      register_tile<kRows, kVectors, false>(row, column);
    } else if (vectors == kVectors) {
      register_tile<kRows, kVectors, true>(row, column);
    } else if constexpr (kVectors > 1) {
      register_tile_of<kRows, kVectors - 1>(vectors, row, column);
    }
  }

  template <int kRows, int kVectors, bool kEndsRagged>
  __attribute__((noinline)) void register_tile(int64_t first_row, int64_t column) const {
    const RowsInPlace<Element> values = this->values;
    Vector<Real> sums[kRows][kVectors] = {};
    SDPA_UNROLL_BY(2) for (int64_t key = 0; key < values.count; ++key) {
      const auto load_value = [&](int v) SDPA_INLINED {
        const int64_t at = column + v * kLanes<Real>;
        const bool is_ragged = kEndsRagged && v == kVectors - 1;
        return is_ragged ? values.load_ragged(key, at) : values.load_whole(key, at);
      };
      if constexpr (kRows == 1 && kLoneRowAsksByKey) {
        __builtin_prefetch(values.rows[values.count + key] + column);
        const Vector<Real> weight = splat(weights[first_row][key]);
        SDPA_UNROLL for (int v = 0; v < kVectors; ++v) sums[0][v] += weight * load_value(v);
        continue;
      }
      // Loading a key's lines together may spill a sum, which only bytes are fast enough to feel.
      Vector<Real> value[kVectors];
      SDPA_UNROLL for (int v = 0; v < kVectors; ++v) value[v] = load_value(v);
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
  values.scale_columns(weights, rows);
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
