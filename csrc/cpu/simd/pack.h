// The compiler's vector type, on which every ISA header builds.
//
// A translation unit includes one ISA header before any kernel header. It names the namespace
// SDPA_ISA, where the kernels then land, and provides there:
//
//   kVectorBytes, kRegisterTileVectors, register_tile_rows    the register file, for gemm.h
//   load_floats, store_halves                                 conversions from and to storage
//   PartialBytes                                              less than a vector, without overrun
//   WideProduct                                               32 x 32 -> 64 bits, for Philox
//
// All else is ordinary arithmetic on vectors, in vector.h and math.h.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/elements.h"

#define SDPA_INLINE inline __attribute__((always_inline))
#define SDPA_UNROLL _Pragma("GCC unroll 32")

namespace sdpa::cpu {

template <class Lane, int kBytes>
struct PackType {
  typedef Lane type __attribute__((vector_size(kBytes)));
};

template <class Lane, int kBytes>
using Pack = typename PackType<Lane, kBytes>::type;

template <class Value>
SDPA_INLINE Value read_unaligned(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
SDPA_INLINE void write_unaligned(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Partial loads and stores for ISAs that cannot mask bytes.
template <int kBytes>
struct CopiedBytes {
  static SDPA_INLINE Pack<uint8_t, kBytes> load(const void* from, int64_t count) {
    Pack<uint8_t, kBytes> bytes{};
    std::memcpy(&bytes, from, count);
    return bytes;
  }
  static SDPA_INLINE void store(void* to, Pack<uint8_t, kBytes> bytes, int64_t count) {
    std::memcpy(to, &bytes, count);
  }
};

}  // namespace sdpa::cpu
