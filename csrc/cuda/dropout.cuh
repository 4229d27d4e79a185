// Which of a thread's weights survive dropout, in the pattern that docs/ops.md defines.
#pragma once

#include "common/philox.h"
#include "cuda/scores.cuh"

namespace sdpa::cuda {

// Bit i says whether the weight of key `first_key + i` is kept, for eight keys.
CUTE_DEVICE uint32_t draw_kept_keys(const Dropout& dropout, uint64_t seed, int sequence,
                                    HeadRow place, int first_key) {
  const uint64_t key = dropout.key_offset + first_key;
  const int phase = key % kKeysPerPhiloxDraw;  // Off zero, the eight straddle two draws.
  uint32_t kept = 0;
  CUTE_NO_UNROLL
  for (int draw = phase != 0; draw >= 0; --draw) {
    uint64_t words[4] = {key / kKeysPerPhiloxDraw + draw,
                         static_cast<uint64_t>(dropout.row_offset + place.row),
                         static_cast<uint64_t>(dropout.head_offset + place.head),
                         static_cast<uint64_t>(dropout.batch_offset + sequence)};
    philox(words, seed);
    kept <<= kKeysPerPhiloxDraw;
    CUTE_UNROLL
    for (int i = 0; i < kKeysPerPhiloxDraw; ++i) {
      const uint32_t number = static_cast<uint32_t>(words[i / 2]) >> (i % 2 * 16) & 0xffff;
      kept |= uint32_t{number >= dropout.threshold} << i;
    }
  }
  return kept >> phase & 0xff;
}

// A quad holds eight neighbouring keys of a row, two to a lane, and one draw serves all eight. So
// each lane draws for a different eight, and they pool the bits.
template <class Scores>
class KeptWeights {
  static constexpr int kColumnsPerWord = 2 * kQuad;
  static constexpr int kWords = (Scores::kOwnColumns + kColumnsPerWord - 1) / kColumnsPerWord;

 public:
  template <class PlaceOf>
  CUTE_DEVICE void draw(const Dropout& dropout, int sequence, PlaceOf place_of, int first_key) {
    const uint64_t seed = *dropout.seed;
    const int member = lane_index() % kQuad;
    CUTE_UNROLL
    for (int r = 0; r < Scores::kOwnRows; ++r) {
      CUTE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        const int step = Scores::column_step(word * kColumnsPerWord + 2 * member);
        const uint32_t kept = draw_kept_keys(dropout, seed, sequence, place_of(r),
                                             first_key + Scores::warp_column() + step);
        words_[r][word] = sum_lanes(kept << (8 * member)) >> (2 * member);
      }
    }
  }

  CUTE_DEVICE void zero_the_rest(Scores& weights) const {
    weights.for_each([&](float& weight, int r, int c) {
      const int bit = c % kColumnsPerWord / 2 * 8 + c % 2;
      if (!(words_[r][c / kColumnsPerWord] >> bit & 1)) weight = 0;
    });
  }

 private:
  uint32_t words_[Scores::kOwnRows][kWords] = {};
};

}  // namespace sdpa::cuda
