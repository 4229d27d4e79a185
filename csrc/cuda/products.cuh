// Matrix products on tensor cores: mma.m16n8k16, fed by ldmatrix.
//
// These use CuTe's instruction atoms on `Fragment`s, not its TiledMMA, whose headers bring in every
// later architecture and take nvcc longer than our kernels do.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

#include "cuda/fragment.cuh"

namespace sdpa::cuda {

template <class Element>
using MmaAtom =
    std::conditional_t<std::is_same_v<Element, Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x16_F32BF16BF16F32_TN>;

// A 16 x 16 block of an operand, as four 8 x 8 matrices in the order that mma takes them: for the
// left operand down and then along the depth, for the right along the depth and then across.
struct OperandBlock {
  uint32_t pairs[4];
};

template <class Tile>
struct Transposed {
  Tile& tile;
};

template <class Tile>
CUTE_DEVICE Transposed<Tile> transposed(Tile& tile) {
  return {tile};
}

// Loads one warp's blocks of an operand. The outer index is the product's row for the left
// operand, and its column for the right; the warp's blocks start at `first_outer`.
template <class Tile, bool kIsLeft, bool kDepthIsColumn>
class BlockLoader {
 public:
  using Element = typename Tile::Element;
  static constexpr int kDepth = kDepthIsColumn ? Tile::kColumns : Tile::kRows;

  CUTE_DEVICE BlockLoader(Tile& tile, int first_outer) {
    const int matrix = lane_index() / 8, line = lane_index() % 8;  // What this lane points at.
    const int outer = first_outer + 8 * (kIsLeft ? matrix % 2 : matrix / 2);
    const int depth = 8 * (kIsLeft ? matrix / 2 : matrix % 2);
    cursor_ = kDepthIsColumn ? tile.cursor(outer + line, depth) : tile.cursor(depth + line, outer);
  }

  CUTE_DEVICE OperandBlock operator()(int outer, int depth) const {
    using Line = const cute::uint128_t;
    OperandBlock block;
    uint32_t* to = block.pairs;
    if constexpr (kDepthIsColumn) {
      cute::SM75_U32x4_LDSM_N::copy(cursor_.template at<Line>(outer, depth), to[0], to[1], to[2],
                                    to[3]);
    } else {
      cute::SM75_U16x8_LDSM_T::copy(cursor_.template at<Line>(depth, outer), to[0], to[1], to[2],
                                    to[3]);
    }
    return block;
  }

 private:
  typename Tile::Cursor cursor_;
};

template <bool kIsLeft, class Tile>
CUTE_DEVICE auto block_loader(Tile& tile, int first_outer) {
  return BlockLoader<Tile, kIsLeft, kIsLeft>(tile, first_outer);
}

template <bool kIsLeft, class Tile>
CUTE_DEVICE auto block_loader(Transposed<Tile> view, int first_outer) {
  return BlockLoader<Tile, kIsLeft, !kIsLeft>(view.tile, first_outer);
}

// `left(m, depth)` gives the block that meets the warp's m-th row of blocks.
template <class Sums, class Left, class Loader>
CUTE_DEVICE void accumulate_blocks(Sums& sums, Left left, const Loader& right) {
  CUTE_UNROLL
  for (int depth = 0; depth < Loader::kDepth; depth += kBlockSide) {
    OperandBlock lefts[Sums::kBlocksDown];
    CUTE_UNROLL
    for (int m = 0; m < Sums::kBlocksDown; ++m) lefts[m] = left(m, depth);
    CUTE_UNROLL
    for (int n = 0; n < Sums::kBlocksAcross; ++n) {
      const OperandBlock block = right(n * Sums::kColumnStride, depth);
      CUTE_UNROLL
      for (int m = 0; m < Sums::kBlocksDown; ++m) {
        CUTE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint32_t *a = lefts[m].pairs, *b = block.pairs + 2 * half;
          float* upper = sums.values[2 * m] + 4 * n + 2 * half;
          float* lower = sums.values[2 * m + 1] + 4 * n + 2 * half;
          MmaAtom<typename Loader::Element>::fma(upper[0], upper[1], lower[0], lower[1],  //
                                                 a[0], a[1], a[2], a[3], b[0], b[1],      //
                                                 upper[0], upper[1], lower[0], lower[1]);
        }
      }
    }
  }
}

// sums += left @ right, where each is a shared tile or `transposed` of one.
template <class Sums, class Left, class Right>
CUTE_DEVICE void add_product(Sums& sums, Left&& left, Right&& right) {
  const auto load_left = block_loader<true>(left, Sums::warp_row());
  const auto load_right = block_loader<false>(right, Sums::warp_column());
  static_assert(decltype(load_left)::kDepth == decltype(load_right)::kDepth);
  accumulate_blocks(
      sums, [&](int m, int depth) { return load_left(m * Sums::kRowStride, depth); }, load_right);
}

// The same with `left` in registers. A warp that holds whole rows of one product has them in just
// the layout that the next one needs.
template <int kRows, int kDepth, int kColumns, int kWarps, class Element>
CUTE_DEVICE void add_rounded_product(Fragment<kRows, kColumns, kWarps, 1>& sums,
                                     const Fragment<kRows, kDepth, kWarps, 1>& left,
                                     SharedTile<Element, kDepth, kColumns>& right) {
  const auto round_block = [&](int m, int depth) {
    const float* upper = left.values[2 * m] + depth / kQuad;
    const float* lower = left.values[2 * m + 1] + depth / kQuad;
    return OperandBlock{{Element::pack(upper[0], upper[1]), Element::pack(lower[0], lower[1]),
                         Element::pack(upper[2], upper[3]), Element::pack(lower[2], lower[3])}};
  };
  accumulate_blocks(sums, round_block, block_loader<false>(right, 0));
}

}  // namespace sdpa::cuda
