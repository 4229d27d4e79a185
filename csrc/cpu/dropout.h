// Dropout's pattern over a patch, drawn for a vector of rows at a time.
#pragma once

#include "common/philox.h"
#include "cpu/patch.h"

namespace sdpa::cpu::SDPA_ISA {

// The four random words of each lane's row, for one draw's worth of keys.
template <class Real>
SDPA_INLINE void draw_words(BitsOf<Vector<Real>> (&words)[4], uint64_t seed, uint64_t draw,
                            uint64_t first_row, uint64_t head, uint64_t sequence) {
  const auto draw_for = [&](WideWords(&state)[4], WideWords rows) SDPA_INLINED {
    state[0] = splat(draw);
    state[1] = rows;
    state[2] = splat(head);
    state[3] = splat(sequence);
    philox(state, seed, WideProduct{});
  };
  if constexpr (std::is_same_v<Real, double>) {
    draw_for(words, first_row + lane_numbers<uint64_t>());
  } else {
    WideWords even[4], odd[4];
    draw_for(even, first_row + 2 * lane_numbers<uint64_t>());
    draw_for(odd, first_row + 2 * lane_numbers<uint64_t>() + 1);
    SDPA_UNROLL for (int i = 0; i < 4; ++i) {
      words[i] = (Vector<uint32_t>)((even[i] & 0xFFFFFFFF) | (odd[i] << 32));
    }
  }
}

// Calls visit(key, lane, factors), counted from the patch's corner, for each vector of the patch.
// A factor is 0 for a dropped weight, and 1 for a kept one: weights may yet be rounded, so
// keep_scale waits for their product.
template <class Real, class Visit>
SDPA_INLINE void for_each_dropout_factor(const Dropout& dropout, const Sequence& sequence,
                                         const Patch& patch, Visit visit) {
  using Signed = decltype(Vector<Real>{} < 0);
  const Range keys = patch.keys.shifted(dropout.key_offset);
  const Range draws = keys.tiles(kKeysPerPhiloxDraw);
  const Range rows = patch.rows.shifted(dropout.row_offset);
  const uint64_t seed = *dropout.seed;
  const uint64_t head = patch.head + dropout.head_offset;
  const uint64_t batch = sequence.index + dropout.batch_offset;
  const LaneOf<Signed> threshold = dropout.threshold;

  for (int64_t draw = draws.begin; draw < draws.end; ++draw) {
    for (int64_t lane = 0; lane < rows.size(); lane += kLanes<Real>) {
      BitsOf<Vector<Real>> words[4];
      draw_words<Real>(words, seed, draw, rows.begin + lane, head, batch);
      SDPA_UNROLL for (int i = 0; i < kKeysPerPhiloxDraw; ++i) {
        const int64_t key = draw * kKeysPerPhiloxDraw + i;
        if (key < keys.begin || key >= keys.end) continue;
        const Signed number = (Signed)((words[i / 2] >> (i % 2 * 16)) & 0xFFFF);
        visit(key - keys.begin, lane, number >= threshold ? splat(Real{1}) : Vector<Real>{});
      }
    }
  }
}

// The same with or without dropout, where every factor is the constant 1. Its last argument is
// keep_scale.
template <class Real, class Visit>
SDPA_INLINE void for_each_weight(const Dropout& dropout, const Sequence& sequence,
                                 const Patch& patch, Visit visit) {
  if (!dropout.seed) {
    return for_each_vector<Real>(
        patch, [&](int64_t key, int64_t lane) { visit(key, lane, splat(Real{1}), Real{1}); });
  }
  for_each_dropout_factor<Real>(
      dropout, sequence, patch,
      [&, keep_scale = Real(dropout.keep_scale)](int64_t key, int64_t lane, Vector<Real> kept) {
        visit(key, lane, kept, keep_scale);
      });
}

}  // namespace sdpa::cpu::SDPA_ISA
