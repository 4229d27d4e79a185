// The products of products.h for CPUs that multiply bfloat16 directly (AVX512-BF16 and AMX).
//
// Those instructions take two steps of the depth at once, from a 32-bit pair. With a pair as its
// element, a product is the same as in float32 at half the depth. Sums stay in float32; weights are
// rounded to bfloat16 on their way in, as on a GPU's tensor cores.
//
// The ISA header provides pair_neighbours, pair_lanes, and a PairMultiplier: a type that multiplies
// a Product<float, Pair>, whose depth is a multiple of its kDepthStep, and whose left operand has
// kSpareRows that may be read past the last.
#pragma once

#include "cpu/products.h"

namespace sdpa::cpu::SDPA_ISA {

template <>
class Products<BFloat16> {
  static_assert(kPanelRows<float> == kQueryTile, "a tile's operands are packed as one panel");
  static constexpr int kWidth = kLanes<float>;
  static constexpr int64_t kSpareRows = PairMultiplier::kSpareRows;

  // The pairs that a depth takes up, padding included.
  static constexpr int64_t pairs_in(int64_t depth) {
    return round_up(ceil_div(depth, 2), PairMultiplier::kDepthStep);
  }

  // AMX loads many steps of the depth at once, walking down a column of cache lines.
  static Buffer<Pair> operand(int64_t rows, int64_t pairs) {
    if (PairMultiplier::kDepthStep == 1) return Buffer<Pair>(rows, pairs);
    return Buffer<Pair>::for_column_walks(rows, pairs);
  }

  static Vector<float> first_of(Vector<Pair> pairs) { return (Vector<float>)(pairs << 16); }
  static Vector<float> second_of(Vector<Pair> pairs) { return (Vector<float>)(pairs & 0xFFFF0000); }

 public:
  static constexpr bool kRoundsWeights = true;

  using Session = PairMultiplier::Session;

  struct Rows {
    Rows(int64_t dim, Uses uses)
        : dim(dim),
          transposed(operand(pairs_in(dim), kQueryTile)),
          row_major(operand(uses.sum ? pairs_in(kQueryTile) : 0, dim)) {}

    Vector<float> column(int64_t d, int64_t lane) const {
      const Vector<Pair> pairs = load(transposed[d / 2] + lane);
      return scale * (d % 2 ? second_of(pairs) : first_of(pairs));
    }

    int64_t dim;
    float scale = 1;  // It would round the operand, so it waits for the result.
    Buffer<Pair> transposed, row_major;
  };

  struct Keys {
    Keys(int64_t capacity, int64_t dim, Uses uses)
        : dim(dim),
          row_major(operand(uses.dot ? capacity + kSpareRows : 0, pairs_in(dim))),
          transposed(uses.sum ? dim + kSpareRows : 0, padded_pairs(capacity)) {}

    // A patch may start at any pair, and its padding reaches up to a depth step further.
    static int64_t padded_pairs(int64_t keys) {
      return ceil_div(keys, 2) + PairMultiplier::kDepthStep - 1;
    }

    int64_t dim, first_key = 0;
    Buffer<Pair> row_major, transposed;
  };

  explicit Products(const ForwardParams& params)
      : widened_(1,
                 (kKeyTile + kWidth) * round_up(larger(params.key_dim, params.value_dim), kWidth)),
        weights_(operand(kKeyTile + kSpareRows + 1, kQueryTile)) {}

  void pack(Rows& to, const TensorRows& from, float scale = 1) {
    const int64_t rows = from.rows.size();
    to.scale = scale;
    pack_transposed<float>(widened(kQueryTile), from);
    pair_rows(to.transposed, widened(kQueryTile), {0, to.dim}, rows);
    if (!to.row_major.data) return;
    pack_row_major(widened(to.dim), from);
    pair_rows(to.row_major, widened(to.dim), {0, rows}, to.dim);
  }

  // A pair always begins at an even key. Otherwise a row's sums would depend on which other rows
  // share its block, and so on the batch and the threads.
  void pack(Keys& to, const KeyRows& from, int64_t /* rows */) {
    const int64_t gap = from.keys.begin % 2, keys = gap + from.keys.size();
    to.first_key = from.keys.begin - gap;
    if (holds_whole_vectors_of_pairs(from)) return pair_without_widening(to, from, gap);
    if (to.row_major.data) {
      pack_keys(widened(to.dim), from);
      pair_columns(to.row_major.from(gap), widened(to.dim), keys - gap, to.dim, pairs_in(to.dim));
    }
    if (to.transposed.data) {
      const Matrix<float> transposed = widened(kKeyTile + kWidth);
      for (int64_t d = 0; gap && d < to.dim; ++d) *transposed[d] = 0;
      pack_keys_transposed(transposed.from(0, gap), from);
      pair_columns(to.transposed, transposed, to.dim, keys, Keys::padded_pairs(keys));
    }
  }

  void dot(Matrix<float> result, const Keys& keys, const Rows& rows, const Patch& patch,
           int64_t /* stretch */ = 0) {
    PairMultiplier::run(
        {result, keys.row_major.from(patch.keys.begin - keys.first_key),
         rows.transposed.from(0, patch.first_lane()), patch.keys.size(), patch.rows.size(),
         pairs_in(keys.dim), Update<float>::overwrite(rows.scale)},
        prefetcher);
  }

  void sum_over_keys(const Panels<float>& sums, const Keys& keys, Matrix<float> weights,
                     const Patch& patch, const float* rescale = nullptr) {
    const int64_t first = patch.keys.begin - keys.first_key;
    const Range depth = Range{0, patch.keys.size()}.shifted(first % 2);
    pair_rows(weights_, weights, depth, patch.rows.size());
    PairMultiplier::run(
        {sums.from(0, patch.first_lane()), keys.transposed.from(0, first / 2), weights_, keys.dim,
         patch.rows.size(), pairs_in(depth.end), Update<float>::add(rescale)},
        prefetcher);
  }

  // sums = sums * rescale + each row's weights, rounded as sum_over_keys rounds them.
  static void sum_rounded(float* sums, Matrix<float> weights, const Patch& patch,
                          const float* rescale) {
    const int64_t keys = patch.keys.size();
    for (int64_t lane = 0; lane < patch.rows.size(); lane += kWidth) {
      Vector<float> even{}, odd{};
      for (int64_t key = 0; key < keys; key += 2) {
        const Vector<float> next = key + 1 < keys ? load(weights[key + 1] + lane) : Vector<float>{};
        const Vector<Pair> pairs = pair_lanes(load(weights[key] + lane), next);
        even += first_of(pairs);
        odd += second_of(pairs);
      }
      store(sums + lane, load(sums + lane) * load(rescale + lane) + (even + odd));
    }
  }

  // Leaves of each weight what sum_over_keys rounds off it.
  static void keep_remainders(Matrix<float> weights, const Patch& patch) {
    for_each_vector<float>(patch, [=](int64_t key, int64_t lane) {
      const Vector<float> exact = load(weights[key] + lane);
      store(weights[key] + lane, exact - first_of(pair_lanes(exact, exact)));
    });
  }

  void sum_over_rows(Matrix<float> sums, Matrix<float> weights, const Rows& rows,
                     const Patch& patch) {
    const int64_t depth = pairs_in(patch.rows.size());
    const Matrix<Pair> left{weights_.data, kQueryTile / 2};
    pair_columns(left, weights, patch.keys.size(), patch.rows.size(), depth);
    PairMultiplier::run({sums, left, rows.row_major.from(patch.first_lane() / 2), patch.keys.size(),
                         rows.dim, depth, Update<float>::add()},
                        prefetcher);
  }

  Prefetcher prefetcher;

 private:
  Matrix<float> widened(int64_t columns) const {
    return {widened_.data, round_up(columns, kWidth)};
  }

  static bool holds_whole_vectors_of_pairs(const KeyRows& from) {
    return !from.scales && from.tensor.column_stride == 1 && from.columns % (2 * kWidth) == 0;
  }

  // Beside AMX's products, the way through float32 would take most of a call with few rows.
  static void pair_without_widening(Keys& to, const KeyRows& from, int64_t gap) {
    const int64_t keys = gap + from.keys.size(), dim = to.dim;
    const BFloat16* lines[kKeyTile + 4 * kWidth] = {};  // Null stands for zeros.
    from.for_each_run([&](const TensorRows& run, int64_t place) {
      const Matrix<BFloat16> source = run.as<BFloat16>();
      for (int64_t row = 0; row < run.rows.size(); ++row) lines[gap + place + row] = source[row];
    });
    for (int64_t key = gap; to.row_major.data && key < keys; ++key) {
      for (int64_t d = 0; d < dim; d += 2 * kWidth) {
        __builtin_memcpy(to.row_major[key] + d / 2, lines[key] + d, kVectorBytes);
      }
    }
    for (int64_t pair = 0; to.transposed.data && pair < Keys::padded_pairs(keys); pair += kWidth) {
      for (int64_t d = 0; d < dim; d += kWidth) {
        const auto widen = [&](int64_t key) SDPA_INLINED {
          return lines[key] ? (Vector<Pair>)load_as<float>(lines[key] + d) : Vector<Pair>{};
        };
        Vector<float> square[kWidth];
        SDPA_UNROLL for (int i = 0; i < kWidth; ++i) {
          square[i] = (Vector<float>)(widen(2 * (pair + i)) >> 16 | widen(2 * (pair + i) + 1));
        }
        transpose(square);
        SDPA_UNROLL for (int i = 0; i < kWidth; ++i) {
          store(to.transposed[d + i] + pair, (Vector<Pair>)square[i]);
        }
      }
    }
  }

  // Pairs each even row with the next. The rows of `from` stand at `places`, with zeros around
  // them.
  static void pair_rows(Matrix<Pair> to, Matrix<float> from, Range places, int64_t columns) {
    const auto row = [&](int64_t place, int64_t column) {
      const bool given = places.begin <= place && place < places.end;
      return given ? load(from[place - places.begin] + column) : Vector<float>{};
    };
    for (int64_t pair = 0; pair < pairs_in(places.end); ++pair) {
      for (int64_t column = 0; column < columns; column += kWidth) {
        store(to[pair] + column, pair_lanes(row(2 * pair, column), row(2 * pair + 1, column)));
      }
    }
  }

  // Pairs each even column with the next, and fills up with zeros to this many pairs.
  static void pair_columns(Matrix<Pair> to, Matrix<float> from, int64_t rows, int64_t columns,
                           int64_t pairs) {
    for (int64_t row = 0; row < rows; ++row) {
      const auto part = [&](int64_t column) {
        return column < columns ? load_some<float>(from[row] + column, 1, columns - column)
                                : Vector<float>{};
      };
      for (int64_t pair = 0; pair < pairs; pair += kWidth) {
        store(to[row] + pair, pair_neighbours(part(2 * pair), part(2 * pair + kWidth)));
      }
    }
  }

  Buffer<float>
      widened_;  // An operand on its way in, which frees the pairing from strides and dtypes.
  Buffer<Pair> weights_;
};

}  // namespace sdpa::cpu::SDPA_ISA
