// Checks instruction_models.h: against the manual's rules, and against this CPU if it has BF16.
//
//   instructions manual|hardware
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string_view>

#include "instruction_models.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define EXPECT(condition) ((condition) ? void() : (std::puts(#condition), std::exit(EXIT_FAILURE)))

namespace sdpa::test {
namespace {

using Config = std::array<uint8_t, 64>;

float from_bits(uint32_t bits) { return bit_cast<float>(bits); }
Pair pair_of(float first, float second) {
  return round_to_bfloat16(first) | round_to_bfloat16(second) << 16;
}

template <class Instruction>
bool faults(Instruction instruction) {
  try {
    instruction();
    return false;
  } catch (const std::runtime_error&) {
    return true;
  }
}

// Tile 0 is a 1 x 2 result, tile 1 a left operand of 1 x 2 pairs, and tile 2 a right one of 2 x 2.
Config small_shapes() {
  Config config{1};
  config[16] = config[18] = config[20] = 8;
  config[48] = config[49] = 1;
  config[50] = 2;
  return config;
}

bool configuring_faults(int byte, uint8_t value) {
  Config config = small_shapes();
  config[byte] = value;
  return faults([&] { ModelTiles::configure(&config); });
}

void check_rounding() {
  EXPECT(round_to_bfloat16(from_bits(0x3F808000)) == 0x3F80);  // Ties go to even,
  EXPECT(round_to_bfloat16(from_bits(0x3F818000)) == 0x3F82);
  EXPECT(round_to_bfloat16(from_bits(0x3F808001)) == 0x3F81);  // and all else to nearest.
  EXPECT(round_to_bfloat16(from_bits(0x807FFFFF)) == 0x8000);
  EXPECT(round_to_bfloat16(from_bits(0x7F800001)) == 0x7FC0);
  EXPECT(add_dot_product(0x0040, pair_of(0x1p100f, 0), 0) == 0);
  EXPECT(add_dot_product(pair_of(0x1p-70f, 0), pair_of(0x1p-70f, 0), 0) == 0);
}

void check_faults() {
  EXPECT(faults(ModelTiles::zero<0>));
  EXPECT(configuring_faults(0, 2));
  for (const int reserved : {2, 15, 32, 47, 56, 63}) EXPECT(configuring_faults(reserved, 1));
  EXPECT(configuring_faults(16, 65) && configuring_faults(17, 1) && configuring_faults(48, 17));
  EXPECT(configuring_faults(48, 0) && configuring_faults(51, 1));

  EXPECT(!configuring_faults(50, 3) && faults([] { ModelTiles::multiply_add<0, 1, 2>(); }));
  EXPECT(!configuring_faults(50, 2) && !faults([] { ModelTiles::multiply_add<0, 1, 2>(); }));
  EXPECT(faults([] { ModelTiles::multiply_add<0, 2, 1>(); }));
  EXPECT(faults([] { ModelTiles::multiply_add<0, 0, 2>(); }));
  EXPECT(faults(ModelTiles::zero<3>));
  ModelTiles::release();
  EXPECT(faults(ModelTiles::zero<0>));
}

void check_product() {
  const Config config = small_shapes();
  const Pair left[] = {pair_of(1, 2), pair_of(3, 4)};
  const Pair right[2][3] = {{pair_of(1, 10), pair_of(-1, 0)}, {pair_of(100, 1000), pair_of(0, 2)}};
  float sums[] = {0.5f, 0.25f};
  ModelTiles::configure(&config);
  ModelTiles::load<0>(sums, 0);
  ModelTiles::load<1>(left, 0);
  ModelTiles::load<2>(right, sizeof right[0]);
  ModelTiles::multiply_add<0, 1, 2>();
  ModelTiles::store<0>(sums, 0);
  EXPECT(sums[0] == 4321.5f && sums[1] == 7.25f);
}

#if defined(__x86_64__)
__attribute__((target("avx512vl,avx512bf16"))) void check_against_hardware() {
  std::mt19937 bits;
  for (int trial = 0; trial < 3'000'000; ++trial) {
    // Any bits, then numbers of like size, whose sums round and cancel, then ties.
    const uint32_t free = trial % 3 == 0 ? 0xFFFFFFFF : trial % 3 == 1 ? 0x81FF81FF : 0xFFFF8000;
    const uint32_t fixed = trial % 3 == 1 ? 0x3E003E00 : 0;
    const uint32_t a = (bits() & free) | fixed, b = (bits() & free) | fixed;
    const float number = from_bits((bits() & free) | fixed);

    const __m128 numbers = _mm_set1_ps(number);
    const auto rounded = (__m128i)_mm_cvtne2ps_pbh(numbers, numbers);
    EXPECT(round_to_bfloat16(number) == uint32_t(_mm_extract_epi16(rounded, 0)));
    const float got = add_dot_product(a, b, number);
    const float want =
        _mm_dpbf16_ps(numbers, (__m128bh)_mm_set1_epi32(a), (__m128bh)_mm_set1_epi32(b))[0];
    EXPECT(std::isnan(want) ? std::isnan(got)
                            : bit_cast<uint32_t>(got) == bit_cast<uint32_t>(want));
  }
}
#else
void check_against_hardware() { EXPECT(!"this is no x86-64 CPU"); }
#endif

}  // namespace
}  // namespace sdpa::test

int main(int count, char** arguments) {
  EXPECT(count == 2);
  if (std::string_view(arguments[1]) == "hardware") {
    sdpa::test::check_against_hardware();
  } else {
    sdpa::test::check_rounding();
    sdpa::test::check_faults();
    sdpa::test::check_product();
  }
  std::puts("agrees");
}
