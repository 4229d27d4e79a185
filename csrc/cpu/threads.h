// How the kernels use the host's threads, without knowing whose they are.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/range.h"
#include "cpu/float_mode.h"

namespace sdpa::cpu {

struct ThreadPool {
  using Body = void (*)(int64_t worker, const void* context);

  int64_t threads;
  // Calls body once for each worker in [0, workers), in parallel if it can, and waits for all.
  void (*run)(int64_t workers, Body body, const void* context);
};

constexpr int64_t kNoItem = -1;

// Calls work(worker, next) once on each worker, where next() gives it items of [0, items) in order
// as it falls free, and then kNoItem. The work must not throw, so whatever a worker needs is
// allocated beforehand.
template <class Work>
void on_each_worker(const ThreadPool& pool, int64_t workers, int64_t items, const Work& work) {
  std::atomic<int64_t> unclaimed{larger(workers, 1)};
  const auto drain = [&](int64_t worker) {
    const FlushDenormals flush;
    // The first items are the costliest, so each worker gets one before any claims a second.
    work(worker, [&, worker, is_first = true]() mutable {
      const int64_t item = std::exchange(is_first, false)
                               ? worker
                               : unclaimed.fetch_add(1, std::memory_order_relaxed);
      return item < items ? item : kNoItem;
    });
  };
  if (workers <= 1) return drain(0);
  pool.run(
      workers,
      [](int64_t worker, const void* context) {
        (*static_cast<decltype(&drain)>(context))(worker);
      },
      &drain);
}

// Calls work(worker, item) for every item in [0, items).
template <class Work>
void share_out(const ThreadPool& pool, int64_t workers, int64_t items, const Work& work) {
  on_each_worker(pool, workers, items, [&](int64_t worker, auto next) {
    for (int64_t item = next(); item != kNoItem; item = next()) work(worker, item);
  });
}

// Consecutive items that a worker claims together.
struct Run {
  Range items;
  bool claims_early;  // Whether it may claim its next run before it starts the last item of this.
};

// Calls work(worker, item, upcoming) for every item of the runs. `upcoming` is the worker's next
// item, so that it can prefetch, or kNoItem if that is not known yet.
template <class Work>
void share_out(const ThreadPool& pool, int64_t workers, const std::vector<Run>& runs,
               const Work& work) {
  on_each_worker(pool, workers, runs.size(), [&](int64_t worker, auto next) {
    for (int64_t index = next(); index != kNoItem;) {
      const auto [items, claims_early] = runs[index];
      index = kNoItem;
      for (int64_t item = items.begin; item < items.end; ++item) {
        int64_t upcoming = item + 1;
        if (upcoming == items.end) {
          if (claims_early) index = next();
          upcoming = index == kNoItem ? kNoItem : runs[index].items.begin;
        }
        work(worker, item, upcoming);
      }
      if (!claims_early) index = next();
    }
  });
}

}  // namespace sdpa::cpu
