// The driver replaces operator new, to poison scratch memory and to make allocations fail.
#pragma once

#include <cstdint>

namespace sdpa::test {

constexpr int64_t kUnlimited = INT64_MAX;

// On this thread, the allocation after the next `count` throws std::bad_alloc.
void allow_allocations(int64_t count);

}  // namespace sdpa::test
