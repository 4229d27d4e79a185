// The floating-point mode that the kernels run in.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace sdpa::cpu {

// While alive, this thread takes denormals for zero. Peaked softmax rows are full of tiny weights,
// and arithmetic on denormals is many times slower on some CPUs.
//
// It also rounds to nearest and traps nothing, whatever the caller has set: exp relies on both, and
// a result must not depend on whether the caller's thread or one of the pool's computed it.
class FlushDenormals {
 public:
  FlushDenormals() : callers_mode_(mode()) { set_mode(kKernelMode); }
  ~FlushDenormals() { set_mode(callers_mode_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDenormalsAreZero = 1 << 6;
  static constexpr uint64_t kKernelMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kDenormalsAreZero;
  static uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(uint64_t mxcsr) { _mm_setcsr(static_cast<unsigned>(mxcsr)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kKernelMode = uint64_t{1} << 24;  // FZ, for inputs and results.
  static uint64_t mode() {
    uint64_t fpcr;
    asm volatile("mrs %0, fpcr" : "=r"(fpcr));
    return fpcr;
  }
  static void set_mode(uint64_t fpcr) { asm volatile("msr fpcr, %0" : : "r"(fpcr) : "memory"); }
#else
  static constexpr uint64_t kKernelMode = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif

  uint64_t callers_mode_;
};

}  // namespace sdpa::cpu
