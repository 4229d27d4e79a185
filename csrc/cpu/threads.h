// How the kernels use the host's threads, without knowing whose they are.
#pragma once

#include <atomic>
#include <cstdint>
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

// Calls work(worker, item, upcoming) for every item in [0, items), which workers take in order as
// they fall free. `upcoming` is the worker's next item, so that it can prefetch. It is kNoItem
// where claiming early would upset the balance: near the end, and among the first `outsized_items`.
// The work must not throw, so whatever a worker needs is allocated beforehand.
template <class Work>
void share_out_with_lookahead(const ThreadPool& pool, int64_t workers, int64_t items,
                              const Work& work, int64_t outsized_items = 0) {
  constexpr int64_t kLateItemsPerWorker = 3;
  const Range looking_ahead =
      workers <= 1 ? Range{0, items}
                   : Range{larger(workers, outsized_items), items - kLateItemsPerWorker * workers};
  std::atomic<int64_t> next{workers <= 1 ? 1 : workers};
  const auto claim = [&] {
    const int64_t item = next.fetch_add(1, std::memory_order_relaxed);
    return item < items ? item : kNoItem;
  };
  const auto drain = [&](int64_t worker) {
    const FlushDenormals flush;
    // The first items are the costliest, so each worker gets one before any claims a second.
    for (int64_t item = worker < items ? worker : kNoItem; item != kNoItem;) {
      const bool looks_ahead = looking_ahead.begin <= item && item < looking_ahead.end;
      const int64_t upcoming = looks_ahead ? claim() : kNoItem;
      work(worker, item, upcoming);
      item = upcoming == kNoItem ? claim() : upcoming;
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

// The same for work(worker, item), without any early claims.
template <class Work>
void share_out(const ThreadPool& pool, int64_t workers, int64_t items, const Work& work) {
  share_out_with_lookahead(
      pool, workers, items, [&](int64_t worker, int64_t item, int64_t) { work(worker, item); },
      items);
}

// The same where a worker takes a whole run of items at a time.
template <class Work>
void share_out(const ThreadPool& pool, int64_t workers, const std::vector<Range>& runs,
               const Work& work) {
  share_out(pool, workers, runs.size(), [&](int64_t worker, int64_t run) {
    for (int64_t item = runs[run].begin; item < runs[run].end; ++item) work(worker, item);
  });
}

}  // namespace sdpa::cpu
