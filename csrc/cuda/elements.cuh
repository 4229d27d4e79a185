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

// Calls visit(Element{}) with the dtype's element type.
template <class Visit>
CUTE_DEVICE void with_element(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat16:
      return visit(Half{});
    case Dtype::kBFloat16:
      return visit(BFloat16{});
    case Dtype::kFloat32:
      return visit(float{});
    case Dtype::kBool:
    case Dtype::kFloat64:
    case Dtype::kInt8:
    case Dtype::kFloat8:
      break;
  }
  __trap();
}

CUTE_DEVICE float widen(float element) { return element; }

template <class Element>
CUTE_DEVICE float widen(Element element) {
  return Element::unpack(element.bits).x;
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
    Chunk chunk;
    with_element(tensor.dtype,
                 [&](auto element) { chunk = read(row.in<decltype(element)>(tensor) + column); });
    return chunk;
  }

  static CUTE_DEVICE Chunk gather(const TensorView& tensor, RowIndex row, int column) {
    Chunk chunk;
    with_element(tensor.dtype, [&](auto element) {
      const auto* source = row.in<decltype(element)>(tensor);
      CUTE_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        chunk.values[i] = widen(source[(column + i) * tensor.column_stride]);
      }
    });
    return chunk;
  }

  static CUTE_DEVICE Chunk not_a_number() { return {{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}}; }

  CUTE_DEVICE void store(const TensorView& tensor, RowIndex row, int column) const {
    with_element(tensor.dtype,
                 [&](auto element) { write(row.in<decltype(element)>(tensor) + column); });
  }

  CUTE_DEVICE void add(const Chunk& other, float factor = 1) {
    CUTE_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] += other.values[i] * factor;
  }

 private:
  static CUTE_DEVICE Chunk read(const float* source) {
    const auto* halves = reinterpret_cast<const float4*>(source);
    const float4 a = halves[0], b = halves[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  template <class Element>
  static CUTE_DEVICE Chunk read(const Element* source) {
    const uint4 pairs = *reinterpret_cast<const uint4*>(source);
    const float2 a = Element::unpack(pairs.x), b = Element::unpack(pairs.y);
    const float2 c = Element::unpack(pairs.z), d = Element::unpack(pairs.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  CUTE_DEVICE void write(float* target) const {
    auto* halves = reinterpret_cast<float4*>(target);
    halves[0] = {values[0], values[1], values[2], values[3]};
    halves[1] = {values[4], values[5], values[6], values[7]};
  }

  template <class Element>
  CUTE_DEVICE void write(Element* target) const {
    *reinterpret_cast<uint4*>(target) = {
        Element::pack(values[0], values[1]), Element::pack(values[2], values[3]),
        Element::pack(values[4], values[5]), Element::pack(values[6], values[7])};
  }
};

}  // namespace sdpa::cuda
