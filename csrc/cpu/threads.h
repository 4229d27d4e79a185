// How the kernels use the host's threads, without knowing whose they are.
#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/float_mode.h"

namespace sdpa::cpu {

struct ThreadPool {
  using Body = void (*)(int64_t worker, const void* context);

  int64_t threads;
  // Calls body once for each worker in [0, workers), in parallel if it can, and waits for all.
  void (*run)(int64_t workers, Body body, const void* context);
};

// Calls work(worker, item) for every item in [0, items), which workers take in order as they fall
// free. It must not throw, so whatever a worker needs is allocated beforehand.
template <class Work>
void share_out(const ThreadPool& pool, int64_t workers, int64_t items, const Work& work) {
  std::atomic<int64_t> next{0};
  const auto drain = [&](int64_t worker) {
    const FlushDenormals flush;
    for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;) {
      work(worker, item);
    }
  };
  if (workers <= 1) return drain(0);
  pool.run(
      workers,
      [](int64_t worker, const void* context) {
        (*static_cast<decltype(&drain)>(context))(worker);
      },
      &drain);
}

}  // namespace sdpa::cpu
