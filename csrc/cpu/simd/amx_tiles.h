// The AMX instructions. These are not the compiler's intrinsics, because GCC's do not tell the
// optimiser that they read and write memory.
#pragma once

#include "cpu/simd/pack.h"

namespace sdpa::cpu {

struct AmxTiles {
  static SDPA_INLINE void configure(const void* config) {
    asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
  }

  static SDPA_INLINE void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static SDPA_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  static SDPA_INLINE void load(const void* from, int64_t stride_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride_bytes), "i"(kTile)
                 : "memory");
  }

  template <int kTile>
  static SDPA_INLINE void store(void* to, int64_t stride_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(stride_bytes), "i"(kTile)
                 : "memory");
  }

  // sum[m][n] += left[m][k] . right[k][n], over pairs k. AT&T syntax reverses the operands.
  template <int kSum, int kLeft, int kRight>
  static SDPA_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

}  // namespace sdpa::cpu
