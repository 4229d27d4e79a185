// Stacks that take turns on one thread, and what the sanitizers must be told about that.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

// Null unless a sanitizer is linked in.
extern "C" {
#define WEAK __attribute__((weak))
WEAK void __sanitizer_start_switch_fiber(void** saved, const void* bottom, size_t size);
WEAK void __sanitizer_finish_switch_fiber(void* saved, const void** bottom, size_t* size);
WEAK void __asan_poison_memory_region(const void* address, size_t size);
WEAK void __asan_unpoison_memory_region(const void* address, size_t size);
WEAK void* __tsan_get_current_fiber();
WEAK void* __tsan_create_fiber(unsigned flags);
WEAK void __tsan_switch_to_fiber(void* fiber, unsigned flags);
WEAK void __tsan_acquire(void* address);
WEAK void __tsan_release(void* address);
#undef WEAK

// swapcontext would make a system call each time, and there are 32 switches in an instruction.
void emulator_switch_stacks(void** save, void* load);
}

asm(R"(
  .pushsection .text
  .type emulator_switch_stacks, @function
emulator_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

// To ThreadSanitizer, what a fiber did before `release` precedes what another does after `acquire`.
inline void release(void* token) {
  if (__tsan_release) __tsan_release(token);
}
inline void acquire(void* token) {
  if (__tsan_acquire) __tsan_acquire(token);
}

class Fiber {
 public:
  // Stands for the calling thread's own stack.
  void adopt_caller() {
    if (__tsan_get_current_fiber) tsan_fiber_ = __tsan_get_current_fiber();
  }

  bool exists() const { return stack_pointer_ != nullptr; }

  // `body` calls `arrive` first, and never returns. `stagger` keeps stacks in different cache sets.
  void create(void (*body)(), size_t stagger) {
    constexpr size_t kGuardBytes = 4096;
    char* memory = static_cast<char*>(
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(memory, kGuardBytes, PROT_NONE);
    bottom_ = memory;
    size_ = kStackBytes;
    void** top = reinterpret_cast<void**>(memory + kStackBytes - stagger * 64 % kGuardBytes);
    top[-2] = reinterpret_cast<void*>(body);  // It starts with the alignment of a call.
    stack_pointer_ = top - 2 - kSavedRegisters;
    if (__tsan_create_fiber) tsan_fiber_ = __tsan_create_fiber(0);
  }

  void switch_to(Fiber& next) {
    if (&next == this) return;
    constexpr unsigned kWithoutOrdering = 1;
    previous_ = this;
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(next.tsan_fiber_, kWithoutOrdering);
    if (__sanitizer_start_switch_fiber)
      __sanitizer_start_switch_fiber(&asan_state_, next.bottom_, next.size_);
    emulator_switch_stacks(&stack_pointer_, next.stack_pointer_);
    arrive();
  }

  void arrive() {
    if (!__sanitizer_finish_switch_fiber) return;
    __sanitizer_finish_switch_fiber(asan_state_, &previous_->bottom_, &previous_->size_);
  }

 private:
  static constexpr size_t kStackBytes = 256 * 1024;
  static constexpr int kSavedRegisters = 6;
  static inline Fiber* previous_ = nullptr;

  void* stack_pointer_ = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
  void* asan_state_ = nullptr;
  void* tsan_fiber_ = nullptr;
};

}  // namespace emulator
