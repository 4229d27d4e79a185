// The two limits of a machine: fused multiply-adds and reads from memory.
// limits.py builds this with -march=native and times the calls.

#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

namespace {

// There are more accumulators than FMA latency times FMA ports, and fewer than registers.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kAccumulators = 24;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kAccumulators = 24;
#else
constexpr int kVectorBytes = 16, kAccumulators = 12;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint64_t __attribute__((vector_size(kVectorBytes)));

constexpr int64_t kStepsPerTask = 1 << 14;
constexpr int64_t kBytesPerTask = 1 << 21;
constexpr int64_t kLineBytes = 64;

// Threads take the next task as they finish one, so a late thread holds nobody up.
template <typename Task>
void share(int64_t threads, int64_t tasks, Task task) {
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    for (int64_t index = next++; index < tasks; index = next++) task(index);
  };
  std::vector<std::thread> helpers;
  for (int64_t i = 1; i < threads; ++i) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
}

// Every loop over the accumulators is unrolled, or they would live in memory.
void multiply_add() {
  volatile float opaque = 1e-9f;
  const Floats factor = Floats{} + opaque;
  Floats sums[kAccumulators];
#pragma GCC unroll 32
  for (int i = 0; i < kAccumulators; ++i) sums[i] = factor + static_cast<float>(i + 1);
  for (int64_t step = 0; step < kStepsPerTask; ++step) {
#pragma GCC unroll 32
    for (int i = 0; i < kAccumulators; ++i) sums[i] += sums[i] * factor;
  }
  Floats total{};
#pragma GCC unroll 32
  for (int i = 0; i < kAccumulators; ++i) total += sums[i];
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) opaque = total[lane];
}

// Reads one task's bytes as equal streams that advance together.
uint64_t sum_words(const char* data, int64_t streams, int64_t prefetch_bytes) {
  const int64_t stream_bytes = kBytesPerTask / streams;
  Words sums{};
  for (int64_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      const char* line = data + stream * stream_bytes + offset;
      if (prefetch_bytes > 0) __builtin_prefetch(line + prefetch_bytes);
      for (int64_t part = 0; part < kLineBytes; part += kVectorBytes) {
        Words words;
        std::memcpy(&words, line + part, kVectorBytes);
        sums += words;
      }
    }
  }
  uint64_t total = 0;
  for (int lane = 0; lane < kVectorBytes / 8; ++lane) total += sums[lane];
  return total;
}

}  // namespace

extern "C" {

// Returns how many floating-point operations it did.
int64_t run_multiply_adds(int64_t threads, int64_t tasks) {
  share(threads, tasks, [](int64_t) { multiply_add(); });
  return tasks * kStepsPerTask * kAccumulators * (kVectorBytes / 4) * 2;
}

// Returns the sum of the 64-bit words it read. `bytes` is a multiple of 2 MiB, and `streams` a
// power of two.
int64_t run_reads(int64_t threads, const char* data, int64_t bytes, int64_t streams,
                  int64_t prefetch_bytes) {
  std::atomic<uint64_t> total{0};
  share(threads, bytes / kBytesPerTask, [&](int64_t task) {
    total += sum_words(data + task * kBytesPerTask, streams, prefetch_bytes);
  });
  return static_cast<int64_t>(total);
}

}  // extern "C"
