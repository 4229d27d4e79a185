// Copies between tensors, in any dtype and strides, and the kernels' own scratch layouts.
#pragma once

#include "common/sequence.h"
#include "cpu/panels.h"

namespace sdpa::cpu::SDPA_ISA {

// Consecutive rows of one head of a tensor.
struct TensorRows {
  const TensorView& tensor;
  int64_t batch, head;
  Range rows;
  int64_t columns, first_column = 0;

  template <class Element>
  Matrix<Element> as() const {
    return {tensor.at<Element>(batch, head, rows.begin) + first_column * tensor.column_stride,
            tensor.row_stride};
  }
};

// Rows of a sequence in a tensor that is shaped like the query.
inline TensorRows query_rows(const TensorView& tensor, const Sequence& sequence, int64_t head,
                             Range rows, int64_t columns) {
  return {tensor, sequence.query_batch, head, rows.shifted(sequence.first_row), columns};
}

// Consecutive keys, or values, of a sequence. Paging may scatter them.
struct KeyRows {
  const TensorView& tensor;
  const Sequence& sequence;
  int64_t head;
  Range keys;
  int64_t columns;
  const TensorView* scales = nullptr;  // Of 8-bit ones.

  // Those of one of its runs, as a column.
  Matrix<float> scales_of(const TensorRows& run) const {
    return {scales->at<float>(run.batch, run.head, run.rows.begin), scales->row_stride};
  }

  // Calls visit(rows, how many came before) for each evenly strided run.
  template <class Visit>
  SDPA_INLINE void for_each_run(Visit visit) const {
    for (int64_t key = keys.begin; key < keys.end;) {
      const Slot slot = sequence.slot(key);
      const int64_t length = smaller(sequence.run_length(key), keys.end - key);
      visit(TensorRows{tensor, slot.batch, head, {slot.row, slot.row + length}, columns},
            key - keys.begin);
      key += length;
    }
  }
};

inline KeyRows key_rows(const ForwardParams& params, const Sequence& sequence, int64_t query_head,
                        Range keys) {
  return {params.key, sequence,       params.key_head(query_head),
          keys,       params.key_dim, params.key_scales ? &params.key_scales : nullptr};
}

inline KeyRows value_rows(const ForwardParams& params, const Sequence& sequence, int64_t query_head,
                          Range keys) {
  return {params.value, sequence,         params.value_head(query_head),
          keys,         params.value_dim, params.value_scales ? &params.value_scales : nullptr};
}

// The products that an operand takes part in: over the head dim, or over its rows.
struct Uses {
  bool dot, sum;
};
constexpr Uses kDotted{true, false}, kSummed{false, true}, kDottedAndSummed{true, true};

// A square of up to kLanes rows and columns, transposed; what lies outside reads as zero bits.
template <class Real, class Element>
SDPA_INLINE void load_transposed(Vector<Real> (&square)[kLanes<Real>], Matrix<Element> from,
                                 int64_t column_stride, int64_t rows, int64_t columns) {
  if (rows >= kLanes<Real> && columns >= kLanes<Real> && column_stride == 1) {
    SDPA_UNROLL for (int row = 0; row < kLanes<Real>; ++row) square[row] = load_as<Real>(from[row]);
  } else if (from.stride == 1 && column_stride != 1) {  // It lies transposed already.
    SDPA_UNROLL for (int column = 0; column < kLanes<Real>; ++column) {
      const Element* line = from.data + column * column_stride;
      square[column] = column < columns ? load_some<Real>(line, 1, rows) : Vector<Real>{};
    }
    return;
  } else {
    Vector<Real> edge[kLanes<Real>];
    for (int row = 0; row < kLanes<Real>; ++row) {
      edge[row] = row < rows ? load_some<Real>(from[row], column_stride, columns) : Vector<Real>{};
    }
    SDPA_UNROLL for (int row = 0; row < kLanes<Real>; ++row) square[row] = edge[row];
  }
  transpose(square);
}

// Calls visit(column, its stride, the columns left) for each vector of a row. Whole vectors of
// adjacent elements get constants for the last two, which folds every test out of their loop.
template <class Real, class Visit>
SDPA_INLINE void for_each_vector_of_row(int64_t columns, int64_t stride, Visit visit) {
  int64_t column = 0;
  if (stride == 1) {
    for (; column + kLanes<Real> <= columns; column += kLanes<Real>) visit(column, 1, kLanes<Real>);
  }
  for (; column < columns; column += kLanes<Real>) visit(column, stride, columns - column);
}

// The same for visit(row, the rows left, column, its stride, the columns left) and each square.
template <class Real, class Visit>
SDPA_INLINE void for_each_square_of(int64_t rows, int64_t columns, int64_t stride, Visit visit) {
  constexpr int kSide = kLanes<Real>;
  for (int64_t row = 0; row < rows; row += kSide) {
    int64_t column = 0;
    if (stride == 1 && row + kSide <= rows) {
      for (; column + kSide <= columns; column += kSide) visit(row, kSide, column, 1, kSide);
    }
    for (; column < columns; column += kSide) {
      visit(row, rows - row, column, stride, columns - column);
    }
  }
}

// Asks for the square below this one. The hardware does not foresee a walk along several rows at
// once, and with few keys the products are too short for prefetcher.h to have fetched them.
template <class Real, class Element>
SDPA_INLINE void request_next_square(Matrix<Element> matrix, int64_t row, int64_t column) {
  if (column * sizeof(Element) % kCacheLine != 0) return;
  SDPA_UNROLL for (int i = 0; i < kLanes<Real>; ++i) {
    __builtin_prefetch(matrix[row + kLanes<Real> + i] + column);
  }
}

// to[column][row] = factor * from[row][column], padded with zeros to whole vectors. The target is a
// Matrix or Panels.
template <class Real, class Target>
void pack_transposed(const Target& to, const TensorRows& from, Real factor = 1) {
  with_element<Real>(from.tensor.dtype, [&](auto element) SDPA_INLINED {
    const auto source = from.as<decltype(element)>();
    for_each_square_of<Real>(from.rows.size(), from.columns, from.tensor.column_stride,
                             [&](int64_t row, int64_t rows, int64_t column, int64_t stride,
                                 int64_t columns) SDPA_INLINED {
                               Vector<Real> square[kLanes<Real>];
                               load_transposed<Real>(square, source.from(row, column * stride),
                                                     stride, rows, columns);
                               request_next_square<Real>(source, row, column * stride);
                               const Matrix<Real> corner = to.from(column, row);
                               SDPA_UNROLL for (int i = 0; i < kLanes<Real>; ++i) {
                                 if (i < columns) store(corner[i], factor * square[i]);
                               }
                             });
  });
}

// to[row][column] = factor * from[row][column], padded with zeros to whole vectors.
template <class Real>
void pack_row_major(Matrix<Real> to, const TensorRows& from, Real factor = 1) {
  if (from.tensor.row_stride == 1 && from.tensor.column_stride > 1) {  // It lies transposed.
    TensorView turned = from.tensor;
    std::swap(turned.row_stride, turned.column_stride);
    const Range columns = Range{0, from.columns}.shifted(from.first_column);
    return pack_transposed<Real>(
        to, {turned, from.batch, from.head, columns, from.rows.size(), from.rows.begin}, factor);
  }
  with_element<Real>(from.tensor.dtype, [&from, to, factor](auto element) SDPA_INLINED {
    const auto source = from.as<decltype(element)>();
    const int64_t rows = from.rows.size(), columns = from.columns;
    const int64_t column_stride = from.tensor.column_stride;
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector_of_row<Real>(
          columns, column_stride, [&](int64_t column, int64_t stride, int64_t count) SDPA_INLINED {
            store(to[row] + column,
                  factor * load_some<Real>(source[row] + column * stride, stride, count));
          });
    }
  });
}

// The two below, for a run of 8-bit keys.
template <class Real, bool kTransposes>
__attribute__((noinline)) void dequantize(Matrix<Real> to, const TensorRows& from,
                                          Matrix<float> scales) {
  const int64_t rows = from.rows.size(), columns = from.columns;
  with_byte(from.tensor.dtype, [&](auto byte) SDPA_INLINED {
    const auto source = from.as<decltype(byte)>();
    if constexpr (kTransposes) {
      for_each_square_of<Real>(
          rows, columns, from.tensor.column_stride,
          [&](int64_t row, int64_t height, int64_t column, int64_t stride,
              int64_t width) SDPA_INLINED {
            Vector<Real> square[kLanes<Real>];
            load_transposed<Real>(square, source.from(row, column * stride), stride, height, width);
            const Vector<Real> factors = load_some<Real>(scales[row], scales.stride, height);
            SDPA_UNROLL for (int i = 0; i < kLanes<Real>; ++i) {
              if (i < width) store(to[column + i] + row, factors * square[i]);
            }
          });
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        const Real factor = *scales[row];
        for_each_vector_of_row<Real>(
            columns, from.tensor.column_stride,
            [&](int64_t column, int64_t stride, int64_t count) SDPA_INLINED {
              store(to[row] + column,
                    factor * load_some<Real>(source[row] + column * stride, stride, count));
            });
      }
    }
  });
}

// to[key][column]
template <class Real>
void pack_keys(Matrix<Real> to, const KeyRows& from) {
  from.for_each_run([&](const TensorRows& run, int64_t place) {
    if (from.scales) return dequantize<Real, false>(to.from(place), run, from.scales_of(run));
    pack_row_major<Real>(to.from(place), run);
  });
}

// to[column][key]
template <class Real>
void pack_keys_transposed(Matrix<Real> to, const KeyRows& from) {
  from.for_each_run([&](const TensorRows& run, int64_t place) {
    if (from.scales) return dequantize<Real, true>(to.from(0, place), run, from.scales_of(run));
    pack_transposed<Real>(to.from(0, place), run);
  });
}

// to[row][column] = factor * from[row][column]. Results always have contiguous rows.
template <class Real>
void unpack(const TensorRows& to, Matrix<Real> from, Real factor = 1) {
  with_element<Real>(to.tensor.dtype, [&to, from, factor](auto element) SDPA_INLINED {
    const auto target = to.as<decltype(element)>();
    const int64_t rows = to.rows.size(), columns = to.columns;
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector_of_row<Real>(
          columns, 1, [&](int64_t column, int64_t, int64_t count) SDPA_INLINED {
            store_some(target[row] + column, factor * load(from[row] + column), count);
          });
    }
  });
}

// to[row][column] = factors[row] * from[column][row]
template <class Real>
void unpack_transposed(const TensorRows& to, const Panels<Real>& from, const Real* factors) {
  with_element<Real>(to.tensor.dtype, [&](auto element) SDPA_INLINED {
    const auto target = to.as<decltype(element)>();
    for_each_square_of<Real>(
        to.rows.size(), to.columns, 1,
        [&](int64_t row, int64_t rows, int64_t column, int64_t, int64_t columns) SDPA_INLINED {
          Vector<Real> square[kLanes<Real>];
          load_transposed<Real>(square, from.from(column, row), 1, columns, kLanes<Real>);
          request_next_square<Real>(target, row, column);
          SDPA_UNROLL for (int i = 0; i < kLanes<Real>; ++i) {
            if (i < rows)
              store_some(target[row + i] + column, factors[row + i] * square[i], columns);
          }
        });
  });
}

}  // namespace sdpa::cpu::SDPA_ISA
