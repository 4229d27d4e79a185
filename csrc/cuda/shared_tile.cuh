// A tile of 16-bit elements in shared memory, swizzled so that no access has a bank conflict.
#pragma once

#include <cute/layout.hpp>
#include <cute/swizzle.hpp>
#include <cute/swizzle_layout.hpp>

#include "cuda/elements.cuh"

namespace sdpa::cuda {

// Columns are cut into panels of 64 or 32. Within a panel, each row's 16-byte chunks are permuted
// by the row's index, which spreads one chunk of eight rows over all 32 banks.
template <class ElementType, int kRowCount, int kColumnCount>
struct alignas(128) SharedTile {
  using Element = ElementType;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kPanel = kColumns % 64 == 0 ? 64 : 32;
  static_assert(kRows % kBlockSide == 0 && kColumns % kPanel == 0);

  template <int kValue>
  using Int = cute::Int<kValue>;
  using Panels =
      cute::Layout<cute::Shape<Int<kRows>, cute::Shape<Int<kPanel>, Int<kColumns / kPanel>>>,
                   cute::Stride<Int<kPanel>, cute::Stride<Int<1>, Int<kRows * kPanel>>>>;
  using Layout = cute::ComposedLayout<cute::Swizzle<kPanel == 64 ? 3 : 2, 3, 3>, Int<0>, Panels>;

  // A thread's own place in the tile, from which it reaches others by steps known at compile
  // time. The swizzle then costs one XOR for each distinct step within a panel, and the rest of
  // the address is the instruction's immediate.
  struct Cursor {
    char* tile;
    int byte;

    // `rows` is a multiple of 8, and `columns` has no bit in common with the cursor's column.
    template <class T>
    CUTE_DEVICE T& at(int rows, int columns) const {
      constexpr int kSize = sizeof(Element);
      const int outer = (rows + columns / kPanel * kRows) * kPanel;
      return *reinterpret_cast<T*>(tile + (byte ^ (columns % kPanel * kSize)) + outer * kSize);
    }
  };

  CUTE_DEVICE Cursor cursor(unsigned row, unsigned column) {
    return {bytes, static_cast<int>(Layout{}(row, column) * sizeof(Element))};
  }

  char bytes[kRows * kColumns * sizeof(Element)];
};

}  // namespace sdpa::cuda
