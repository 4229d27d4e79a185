// Runs one block at a time, and in it each warp alone until it reaches a barrier. That is the
// schedule under which a missing barrier does the most harm.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "emulator.h"
#include "fiber.h"

namespace sdpa::cuda {
alignas(128) char shared_memory[emulator::kMostSharedBytes];
}

namespace emulator {

Settings settings;
Counts counts;
Index thread_index, block_index, block_size;

namespace {

constexpr unsigned kMostThreads = 1024;
constexpr int kMostPendingCopies = 128;
constexpr int kNotANumber = 0xff;  // Bytes that are NaN in every floating type.

struct Thread {
  Fiber fiber;
  PendingCopy copies[kMostPendingCopies];
  int pending = 0;
};

// What the threads that have come to a meeting point so far agree on.
template <class Reason>
struct Meeting {
  unsigned arrived = 0;
  Reason reason{};

  // True for the last to come.
  bool join(Reason own, unsigned expected, const char* disagreement) {
    if (arrived > 0 && own != reason) fault(disagreement);
    reason = own;
    arrived = (arrived + 1) % expected;
    return arrived == 0;
  }
};

Thread threads[kMostThreads];
Fiber host;
const std::function<void()>* running_kernel;
size_t shared_bytes_in_use;
unsigned turn;  // The running thread's place in the order.

Meeting<Instruction> warp_meeting;
void* operands_by_lane[kLanes];
Meeting<int> block_meeting;  // By the barrier's line, or 0 for the kernel's end.
unsigned barriers_passed;
bool votes[2];
char barrier_tokens[2], start_token, end_token;  // Two, since a thread may be one barrier ahead.

Place omitted{"", 0};

unsigned in_order(unsigned place, unsigned count) {
  return settings.backwards ? count - 1 - place : place;
}

Thread& running() { return threads[thread_index.x]; }

Fiber& begin_turn(unsigned next) {
  turn = next;
  thread_index.x = in_order(turn, block_size.x);
  return running().fiber;
}

void pass_to(unsigned next) {
  Fiber& own = running().fiber;
  own.switch_to(begin_turn(next));
}

bool join_block(int line) {
  if (warp_meeting.arrived) fault("only some lanes of a warp reach a warp-wide instruction");
  return block_meeting.join(line, block_size.x, "a block's threads reach different barriers");
}

[[noreturn]] void run_thread() {
  running().fiber.arrive();
  for (;;) {
    acquire(&start_token);
    (*running_kernel)();
    if (running().pending) fault("a thread ends with a cp.async in flight");
    release(&end_token);
    if (join_block(0)) {
      running().fiber.switch_to(host);
    } else {
      pass_to(turn + 1);
    }
  }
}

void run_block(unsigned block) {
  block_index.x = block;
  std::memset(shared_memory(), kNotANumber, shared_bytes_in_use);
  release(&start_token);
  host.switch_to(begin_turn(0));
  acquire(&end_token);
}

}  // namespace

void omit(const char* file_name, int line) { omitted = {file_name, line}; }

bool is_omitted(Place place) {
  return place.line == omitted.line &&
         !std::strcmp(std::strrchr(place.file, '/') + 1, omitted.file);
}

void fault(const char* what) {
  std::fprintf(stderr, "emulator: %s (block %u, thread %u)\n", what, block_index.x, thread_index.x);
  std::abort();
}

char* shared_memory() { return sdpa::cuda::shared_memory; }

void check_shared(const void* address, size_t bytes) {
  const size_t offset = static_cast<const char*>(address) - shared_memory();
  if (offset % bytes) fault("misaligned access to shared memory");
  if (offset >= shared_bytes_in_use) fault("access outside shared memory");
}

void run_grid(unsigned blocks, unsigned thread_count, size_t shared_bytes,
              const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  if (thread_count % kLanes || thread_count > kMostThreads) fault("a block must be whole warps");
  ++counts.launches;
  counts.blocks += blocks;
  block_size.x = thread_count;
  running_kernel = &kernel;
  shared_bytes_in_use = shared_bytes;
  if (__asan_poison_memory_region) {
    __asan_poison_memory_region(shared_memory(), kMostSharedBytes);
    __asan_unpoison_memory_region(shared_memory(), shared_bytes);
  }
  host.adopt_caller();
  for (unsigned i = 0; i < thread_count; ++i) {
    if (!threads[i].fiber.exists()) threads[i].fiber.create(run_thread, 5 * i);
  }
  for (unsigned i = 0; i < blocks; ++i) run_block(in_order(i, blocks));
}

bool barrier(Place place, bool vote) {
  if (is_omitted(place)) return vote;
  const unsigned phase = barriers_passed % 2;
  votes[phase] = vote || (turn > 0 && votes[phase]);
  release(&barrier_tokens[phase]);
  const bool is_last = join_block(place.line);
  barriers_passed += is_last;
  pass_to(is_last ? 0 : turn + 1);
  acquire(&barrier_tokens[phase]);
  return votes[phase];
}

void across_warp(Instruction instruction, void* operands) {
  if (warp_meeting.arrived != turn % kLanes)
    fault("only some lanes of a warp reach a warp-wide instruction");
  operands_by_lane[thread_index.x % kLanes] = operands;
  const bool is_last =
      warp_meeting.join(instruction, kLanes, "a warp's lanes reach different instructions");
  if (is_last) instruction(operands_by_lane);
  pass_to(is_last ? turn + 1 - kLanes : turn + 1);
}

void defer(PendingCopy copy) {
  Thread& own = running();
  if (own.pending == kMostPendingCopies) fault("too many cp.async in flight");
  own.copies[own.pending++] = copy;
}

bool take_deferred(PendingCopy& copy) {
  Thread& own = running();
  if (own.pending == 0) return false;
  copy = own.copies[--own.pending];
  return true;
}

}  // namespace emulator
