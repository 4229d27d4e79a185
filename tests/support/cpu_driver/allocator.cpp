#include "allocator.h"

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <new>

namespace {

thread_local int64_t allowed = sdpa::test::kUnlimited;

// Buffer aligns by skipping ahead. From this far into a cache line it skips nearly all of its spare
// bytes, so that ASan sees an overrun of a single vector.
constexpr size_t kLine = 64, kIntoLine = 16;

void* allocate(size_t bytes, size_t alignment) {
  void* memory;
  if (allowed-- == 0 || posix_memalign(&memory, alignment, bytes)) throw std::bad_alloc();
  return std::memset(memory, 0xFF, bytes);  // A NaN in every type.
}

}  // namespace

void sdpa::test::allow_allocations(int64_t count) { allowed = count; }

void* operator new(size_t bytes) { return allocate(bytes, alignof(std::max_align_t)); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

// std::stable_sort asks this way, and manages without.
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }

void* operator new(size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<size_t>(alignment));
}
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }

void* operator new[](size_t bytes) {
  return static_cast<char*>(allocate(kIntoLine + bytes, kLine)) + kIntoLine;
}
void operator delete[](void* memory) noexcept {
  if (memory) std::free(static_cast<char*>(memory) - kIntoLine);
}
void operator delete[](void* memory, size_t) noexcept { operator delete[](memory); }
