// The two 16-bit types, and access to tensors whose dtype is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "cuda/thread.cuh"

namespace sdpa::cuda {

template <class To, class From>
CUTE_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// A register holds two elements, the first in its low half.
struct Half {
  static constexpr Dtype kDtype = Dtype::kFloat16;
  uint16_t bits;

  static CUTE_DEVICE uint32_t pack(float first, float second) {
    return same_bits<uint32_t>(__floats2half2_rn(first, second));
  }
  static CUTE_DEVICE float2 unpack(uint32_t pair) {
    return __half22float2(same_bits<__half2>(pair));
  }
};

struct BFloat16 {
  static constexpr Dtype kDtype = Dtype::kBFloat16;
  uint16_t bits;

  static CUTE_DEVICE uint32_t pack(float first, float second) {
    return same_bits<uint32_t>(__floats2bfloat162_rn(first, second));
  }
  static CUTE_DEVICE float2 unpack(uint32_t pair) {
    return {same_bits<float>(pair << 16), same_bits<float>(pair & 0xffff0000)};
  }
};

CUTE_DEVICE uint32_t pack(Dtype dtype, float first, float second) {
  return dtype == Dtype::kFloat16 ? Half::pack(first, second) : BFloat16::pack(first, second);
}

CUTE_DEVICE float2 unpack(Dtype dtype, uint32_t pair) {
  return dtype == Dtype::kFloat16 ? Half::unpack(pair) : BFloat16::unpack(pair);
}

// One row of a (batch, head, row, column) tensor.
struct RowIndex {
  int64_t batch, head, row;

  template <class Element>
  CUTE_DEVICE Element* in(const TensorView& tensor) const {
    return tensor.at<Element>(batch, head, row);
  }
};

// Eight neighbouring columns, widened. `load` and `store` need them dense and aligned.
struct Chunk {
  float values[kChunk] = {};

  static CUTE_DEVICE Chunk load(const TensorView& tensor, RowIndex row, int column) {
    if (tensor.dtype == Dtype::kFloat32) {
      const auto* source = reinterpret_cast<const float4*>(row.in<float>(tensor) + column);
      const float4 a = source[0], b = source[1];
      return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    const uint4 pairs = *reinterpret_cast<const uint4*>(row.in<uint16_t>(tensor) + column);
    const float2 a = unpack(tensor.dtype, pairs.x), b = unpack(tensor.dtype, pairs.y);
    const float2 c = unpack(tensor.dtype, pairs.z), d = unpack(tensor.dtype, pairs.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  static CUTE_DEVICE Chunk gather(const TensorView& tensor, RowIndex row, int column) {
    Chunk chunk;
    CUTE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const int64_t offset = (column + i) * tensor.column_stride;
      chunk.values[i] = tensor.dtype == Dtype::kFloat32
                            ? row.in<float>(tensor)[offset]
                            : unpack(tensor.dtype, row.in<uint16_t>(tensor)[offset]).x;
    }
    return chunk;
  }

  static CUTE_DEVICE Chunk not_a_number() { return {{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}}; }

  CUTE_DEVICE void store(const TensorView& tensor, RowIndex row, int column) const {
    const float* v = values;
    if (tensor.dtype == Dtype::kFloat32) {
      auto* target = reinterpret_cast<float4*>(row.in<float>(tensor) + column);
      target[0] = {v[0], v[1], v[2], v[3]};
      target[1] = {v[4], v[5], v[6], v[7]};
      return;
    }
    *reinterpret_cast<uint4*>(row.in<uint16_t>(tensor) + column) = {
        pack(tensor.dtype, v[0], v[1]), pack(tensor.dtype, v[2], v[3]),
        pack(tensor.dtype, v[4], v[5]), pack(tensor.dtype, v[6], v[7])};
  }

  CUTE_DEVICE void add(const Chunk& other, float factor = 1) {
    CUTE_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] += other.values[i] * factor;
  }
};

}  // namespace sdpa::cuda
