// Hides the scores that lie outside a row's window or past the end of its sequence.
#pragma once

#include "common/sequence.h"
#include "cuda/thread.cuh"

namespace sdpa::cuda {

// A sequence's window in 32 bits, for the main loops: row i sees keys [i + begin, i + end).
class Mask {
 public:
  CUTE_DEVICE explicit Mask(const Sequence& sequence)
      : rows(sequence.rows),
        keys(sequence.keys),
        begin_(narrow(sequence.diagonal - sequence.left)),
        end_(narrow(sequence.diagonal + sequence.right + 1)) {}

  // The first and the last key that any row sees.
  CUTE_DEVICE int first_seen() const { return max(begin_, 0); }
  CUTE_DEVICE int last_seen() const { return min(rows - 1 + end_, keys) - 1; }

  // Whether each row from `first_row` to `last_row` sees a whole tile of keys. Most tiles are so.
  CUTE_DEVICE bool shows_all(int first_row, int last_row, int first_key, int key_tile) const {
    return (last_row < rows) & (last_row + begin_ <= first_key) &
           (first_key + key_tile <= min(first_row + end_, keys));
  }

  // `row_of(r)` is the sequence's row for the thread's r-th.
  template <class Scores, class RowOf>
  CUTE_DEVICE void hide(Scores& scores, RowOf row_of, int first_key) const {
    const int own_first_key = first_key + Scores::column(0);
    CUTE_UNROLL
    for (int r = 0; r < Scores::kOwnRows; ++r) {
      const int row = row_of(r);
      const int begin = row + begin_ - own_first_key;
      const int end = (row < rows ? min(row + end_, keys) : 0) - own_first_key;
      CUTE_UNROLL
      for (int c = 0; c < Scores::kOwnColumns; ++c) {
        const int step = Scores::column_step(c);
        if (step < begin || step >= end) scores.values[r][c] = -INFINITY;
      }
    }
  }

  int rows, keys;

 private:
  static CUTE_DEVICE int narrow(int64_t distance) {
    return larger(-kLongestSequence, smaller(distance, kLongestSequence));
  }

  int begin_, end_;
};

}  // namespace sdpa::cuda
