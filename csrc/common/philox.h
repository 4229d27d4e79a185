// Philox-4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), the source of
// dropout's pattern. docs/ops.md says which bits belong to which weight.
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace sdpa {

constexpr int kPhiloxRounds = 7;
constexpr int kKeysPerPhiloxDraw = 8;  // Four words of two 16-bit numbers.

struct ScalarWideProduct {
  SDPA_HOST_DEVICE uint64_t operator()(uint64_t word, uint32_t factor) const {
    return uint64_t{static_cast<uint32_t>(word)} * factor;
  }
};

// Turns a counter into random words, in place. A word is the low half of a uint64_t, or of each
// lane of a vector of them: that is the form in which SIMD units multiply 32 by 32 bits into 64.
// The high halves hold garbage, on the way in and out.
template <class Word, class WideProduct = ScalarWideProduct>
SDPA_HOST_DEVICE void philox(Word (&words)[4], uint64_t seed, WideProduct multiply = {}) {
  constexpr uint32_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
  constexpr uint32_t kKeySteps[] = {0x9E3779B9, 0xBB67AE85};
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t low_key = seed + uint64_t{kKeySteps[0]} * round;
    const uint64_t high_key = (seed >> 32) + uint64_t{kKeySteps[1]} * round;
    const Word first = multiply(words[0], kMultipliers[0]);
    const Word second = multiply(words[2], kMultipliers[1]);
    words[0] = (second >> 32) ^ words[1] ^ low_key;
    words[1] = second;
    words[2] = (first >> 32) ^ words[3] ^ high_key;
    words[3] = first;
  }
}

}  // namespace sdpa
