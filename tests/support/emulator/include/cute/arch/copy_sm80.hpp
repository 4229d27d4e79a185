// cp.async. Its target holds NaN from the copy's start until its thread waits.
#pragma once

#include <cuda_runtime.h>

#include <cute/numeric/int.hpp>

namespace cute {

template <class Bytes>
struct SM80_CP_ASYNC_CACHEGLOBAL_ZFILL {
  static_assert(sizeof(Bytes) == 16);

  static void copy(const Bytes& global, Bytes& shared, bool exists) {
    emulator::check_shared(&shared, sizeof(Bytes));
    if (reinterpret_cast<uintptr_t>(&global) % sizeof(Bytes))
      emulator::fault("misaligned cp.async");
    shared = Bytes(~uint64_t{0}, ~uint64_t{0});
    emulator::defer({&shared, exists ? &global : nullptr});
  }
};

template <int kGroupsLeft>
void cp_async_wait(emulator::Place place = emulator::Place::here()) {
  static_assert(kGroupsLeft == 0, "only cp.async.wait_all is emulated");
  if (emulator::is_omitted(place)) return;
  for (emulator::PendingCopy copy; emulator::take_deferred(copy);) {
    *static_cast<uint4*>(copy.target) =
        copy.source ? *static_cast<const uint4*>(copy.source) : uint4{};
  }
}

}  // namespace cute
