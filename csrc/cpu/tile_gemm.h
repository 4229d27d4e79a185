// gemm.h's product on AMX: eight tile registers of 16 rows by 64 bytes, of which four hold a 2 x 2
// block of the result, two the left operand and two the right.
#pragma once

#include "cpu/gemm.h"

namespace sdpa::cpu::SDPA_ISA {

// Tiles supplies the instructions, or a model of them.
template <class Tiles>
class TileMultiplier {
  static constexpr int kSide = 16;
  static_assert(kLanes<float> == kSide, "a tile's row must be one vector");
  static constexpr int kRegisters = 8;
  static constexpr int kLeft = 4, kRight = 6;  // The operands' first registers.

 public:
  static constexpr int64_t kDepthStep = kSide;
  static constexpr int64_t kSpareRows = kSide - 1;

  // Gives this thread's tile registers their shapes.
  struct Session {
    Session() {
      struct alignas(64) {
        uint8_t palette = 1, start_row = 0, reserved[14] = {};
        uint16_t row_bytes[16] = {};
        uint8_t rows[16] = {};
      } config;
      for (int tile = 0; tile < kRegisters; ++tile) {
        config.row_bytes[tile] = kVectorBytes;
        config.rows[tile] = kSide;
      }
      Tiles::configure(&config);
    }
    ~Session() { Tiles::release(); }
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
  };

  static void run(const Product<float, Pair>& product, Prefetcher& prefetcher) {
    for (int64_t column = 0; column < product.columns; column += 2 * kSide) {
      for (int64_t row = 0; row < product.rows; row += 2 * kSide) {
        const bool tall = product.rows - row > kSide, wide = product.columns - column > kSide;
        const auto block = tall ? (wide ? multiply_block<2, 2> : multiply_block<2, 1>)
                                : (wide ? multiply_block<1, 2> : multiply_block<1, 1>);
        prefetcher.advance(product.depth);
        block(product, row, column);
      }
    }
  }

 private:
  // Register numbers are immediates, so these loops unroll at compile time.
  template <int kCount, class Visit>
  static SDPA_INLINE void repeat(Visit visit) {
    visit(std::integral_constant<int, 0>{});
    if constexpr (kCount == 2) visit(std::integral_constant<int, 1>{});
  }

  template <int kRows, int kColumns>
  static void multiply_block(const Product<float, Pair>& product, int64_t first_row,
                             int64_t first_column) {
    const auto each_sum = [](auto visit) SDPA_INLINED {
      repeat<kRows>([&](auto i) { repeat<kColumns>([&](auto j) { visit(i, j); }); });
    };
    const Matrix<Pair> left = product.left.from(first_row),
                       right = product.right.from(0, first_column);

    each_sum([](auto i, auto j) { Tiles::template zero<2 * i + j>(); });
    for (int64_t step = 0; step < product.depth; step += kSide) {
      repeat<kRows>([&](auto i) {
        Tiles::template load<kLeft + i>(left[i * kSide] + step, left.stride * sizeof(Pair));
      });
      repeat<kColumns>([&](auto j) {
        Tiles::template load<kRight + j>(right[step] + j * kSide, right.stride * sizeof(Pair));
      });
      each_sum(
          [](auto i, auto j) { Tiles::template multiply_add<2 * i + j, kLeft + i, kRight + j>(); });
    }

    // Through the stack: tiles cannot scale, and spare rows must not reach the result.
    Vector<float> sums[kRows * kSide][kColumns];
    each_sum([&](auto i, auto j) {
      Tiles::template store<2 * i + j>(&sums[i * kSide][j], sizeof sums[0]);
    });
    write_sums(product, sums, first_row, first_column,
               smaller(kRows * kSide, product.rows - first_row));
  }
};

}  // namespace sdpa::cpu::SDPA_ISA
