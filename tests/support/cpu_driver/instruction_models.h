// AVX512-BF16 and AMX in portable C++, after the pseudocode in Intel's Software Developer's Manual.
// Where the CPU would fault, these throw.
#pragma once

#include <array>
#include <stdexcept>

#include "cpu/elements.h"

namespace sdpa::test {

using cpu::bit_cast;
using cpu::Pair;

// All of these instructions read and write denormals as zeros, whatever MXCSR says.
inline uint32_t flushed(uint32_t bits) { return bits & 0x7F800000 ? bits : bits & 0x80000000; }
inline float flushed(float value) { return bit_cast<float>(flushed(bit_cast<uint32_t>(value))); }

// One lane of VCVTNE2PS2BF16: to nearest, ties to even.
inline uint32_t round_to_bfloat16(float value) {
  const uint32_t bits = flushed(bit_cast<uint32_t>(value));
  const uint32_t kept = bits >> 16, lost = bits & 0xFFFF;
  if (std::isnan(value)) return kept | 0x40;
  return kept + (lost > 0x8000 || (lost == 0x8000 && kept % 2));
}

inline float first_of(Pair pair) { return bit_cast<float>(flushed(pair << 16)); }
inline float second_of(Pair pair) { return bit_cast<float>(flushed(pair & 0xFFFF0000)); }

// A product of two bfloat16 is exact, and doubles are wide enough for the sum to round as if once.
inline float fused_multiply_add(float a, float b, float sum) {
  return flushed(static_cast<float>(double{a} * b + sum));
}

// One lane of VDPBF16PS, which takes the second elements first.
inline float add_dot_product(Pair a, Pair b, float sum) {
  sum = fused_multiply_add(second_of(a), second_of(b), flushed(sum));
  return fused_multiply_add(first_of(a), first_of(b), sum);
}

// Stands in for AmxTiles. Like the registers, its state belongs to a thread.
class ModelTiles {
  static constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

  struct Tile {
    int rows, row_bytes;  // Zero until configured.
    uint32_t words[kMostRows][kMostRowBytes / 4];
  };

 public:
  // LDTILECFG. Byte 0 is the palette, 16-bit row sizes start at 16, and row counts at 48.
  static void configure(const void* config) {
    std::array<uint8_t, 64> bytes;
    std::memcpy(bytes.data(), config, bytes.size());
    release();
    if (bytes[0] == 0) return;
    fault_unless(bytes[0] == 1, "#GP: no such palette");
    fault_unless(bytes[1] == 0, "start_row would make the next load skip rows");
    for (const auto& [begin, end] : {std::pair{2, 16}, {32, 48}, {56, 64}}) {
      for (int i = begin; i < end; ++i) fault_unless(bytes[i] == 0, "#GP: a reserved byte is set");
    }
    for (int i = 0; i < kTiles; ++i) {
      const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
      fault_unless(rows <= kMostRows && row_bytes <= kMostRowBytes, "#GP: a tile is too large");
      fault_unless((rows == 0) == (row_bytes == 0), "#GP: a tile is half configured");
      tiles_[i] = {rows, row_bytes, {}};
    }
  }

  static void release() { tiles_ = {}; }

  template <int kTile>
  static void zero() {
    Tile& tile = configured<kTile>();
    tile = {tile.rows, tile.row_bytes, {}};
  }

  template <int kTile>
  static void load(const void* from, int64_t stride_bytes) {
    Tile& tile = of_whole_words<kTile>();
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(tile.words[row], static_cast<const char*>(from) + row * stride_bytes,
                  tile.row_bytes);
    }
  }

  template <int kTile>
  static void store(void* to, int64_t stride_bytes) {
    const Tile& tile = of_whole_words<kTile>();
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride_bytes, tile.words[row], tile.row_bytes);
    }
  }

  // TDPBF16PS
  template <int kSum, int kLeft, int kRight>
  static void multiply_add() {
    fault_unless(kSum != kLeft && kSum != kRight && kLeft != kRight, "#UD: a tile is used twice");
    multiply_add(of_whole_words<kSum>(), of_whole_words<kLeft>(), of_whole_words<kRight>());
  }

 private:
  // The pairs' first and second elements have a sum each, and the old result joins last.
  static void multiply_add(Tile& sum, const Tile& left, const Tile& right) {
    fault_unless(sum.rows == left.rows && sum.row_bytes == right.row_bytes &&
                     left.row_bytes / 4 == right.rows,
                 "#UD: the tiles' shapes do not match");
    for (int m = 0; m < sum.rows; ++m) {
      for (int n = 0; n < sum.row_bytes / 4; ++n) {
        float firsts = 0, seconds = 0;
        for (int k = 0; k < right.rows; ++k) {
          const Pair a = left.words[m][k], b = right.words[k][n];
          firsts = fused_multiply_add(first_of(a), first_of(b), firsts);
          seconds = fused_multiply_add(second_of(a), second_of(b), seconds);
        }
        const float old = bit_cast<float>(flushed(sum.words[m][n]));
        sum.words[m][n] = flushed(bit_cast<uint32_t>(old + flushed(firsts + seconds)));
      }
    }
  }

  static void fault_unless(bool condition, const char* fault) {
    if (!condition) throw std::runtime_error(fault);
  }

  template <int kTile>
  static Tile& configured() {
    static_assert(0 <= kTile && kTile < kTiles);
    fault_unless(tiles_[kTile].rows > 0, "#UD: the tile is not configured");
    return tiles_[kTile];
  }

  template <int kTile>
  static Tile& of_whole_words() {
    fault_unless(tiles_[kTile].row_bytes % 4 == 0, "#UD: a row ends within a word");
    return configured<kTile>();
  }

  static inline thread_local std::array<Tile, kTiles> tiles_;
};

}  // namespace sdpa::test
