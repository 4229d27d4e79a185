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
// All else is ordinary arithmetic on vectors, in vector.h, math.h and functions.h.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/elements.h"

#define SDPA_INLINED __attribute__((always_inline))  // For a lambda.
#define SDPA_INLINE inline SDPA_INLINED
#define SDPA_PRAGMA(text) _Pragma(#text)
#define SDPA_UNROLL_BY(count) SDPA_PRAGMA(GCC unroll count)
#define SDPA_UNROLL SDPA_UNROLL_BY(32)

namespace sdpa::cpu {

constexpr double kLn2 = 0.693147180559945309417;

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

// Copies fewer than 2 * kPiece bytes as two pieces that may overlap. It spares a call to memcpy.
template <int kPiece>
SDPA_INLINE void copy_few_bytes(char* to, const char* from, int64_t count) {
  if (count >= kPiece) {
    std::memcpy(to, from, kPiece);
    std::memcpy(to + count - kPiece, from + count - kPiece, kPiece);
  } else if constexpr (kPiece > 1) {
    copy_few_bytes<kPiece / 2>(to, from, count);
  }
}

// Partial loads and stores for ISAs that cannot mask bytes.
template <int kBytes>
struct CopiedBytes {
  static SDPA_INLINE int64_t span(int64_t count) { return count; }  // The bytes that are touched.
  static SDPA_INLINE Pack<uint8_t, kBytes> load(const void* from, int64_t count) {
    Pack<uint8_t, kBytes> bytes{};
    copy_few_bytes<kBytes / 2>(reinterpret_cast<char*>(&bytes), static_cast<const char*>(from),
                               count);
    return bytes;
  }
  static SDPA_INLINE void store(void* to, Pack<uint8_t, kBytes> bytes, int64_t count) {
    copy_few_bytes<kBytes / 2>(static_cast<char*>(to), reinterpret_cast<char*>(&bytes), count);
  }
};

}  // namespace sdpa::cpu
