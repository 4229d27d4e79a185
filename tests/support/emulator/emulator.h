// A GPU on the CPU, faithful enough to run csrc/cuda unchanged. docs/cuda.md says how it works.
//
// Kernels reach this through the headers in include/, which stand in for CUDA's and for CuTe's
// inline assembly. Those make each thread's memory accesses themselves, where a sanitizer sees
// them; what lies behind this interface is compiled without one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

constexpr int kLanes = 32;
constexpr int kMostSharedBytes = 227 * 1024;

struct Settings {
  int shared_bytes = kMostSharedBytes;
  int multiprocessors = 4;
  int backwards = 0;  // Runs blocks, warps and lanes from the last to the first.
};

struct Counts {
  int64_t launches, blocks, products, matrix_loads, bank_conflicts;
};

extern Settings settings;
extern Counts counts;

// Of the running thread.
struct Index {
  unsigned x;
};
extern Index thread_index, block_index, block_size;

// Where a kernel calls a function that takes this as a default argument.
struct Place {
  const char* file;
  int line;

  static Place here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

// Plants a bug: the barrier or wait on this line of the file of this name does nothing.
void omit(const char* file_name, int line);
bool is_omitted(Place place);

[[noreturn]] void fault(const char* what);

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel);
char* shared_memory();

// Faults unless these bytes are aligned to their size and within the launch's shared memory.
void check_shared(const void* address, size_t bytes);

// Returns whether any thread's `vote` is set.
bool barrier(Place place, bool vote);

// Once all lanes of the warp have arrived, runs `instruction` on their operands.
using Instruction = void (*)(void* const* operands_by_lane);
void across_warp(Instruction instruction, void* operands);

// The running thread's copies that it has not yet waited for.
struct PendingCopy {
  void* target;
  const void* source;  // Null fills with zeros.
};
void defer(PendingCopy copy);
bool take_deferred(PendingCopy& copy);

// The warp-wide instructions, each with one lane's operands.
struct Shuffle {
  uint32_t value;
  int lane_mask;
  uint32_t result;
};
void shuffle_xor(void* const* operands);

struct MatrixLoad {
  const void* address;
  uint16_t line[8];
  uint32_t result[4];
};
void load_matrices(void* const* operands);
void load_matrices_transposed(void* const* operands);

struct Product {
  uint32_t a[4], b[2];
  float c[4];
};
void multiply_float16(void* const* operands);
void multiply_bfloat16(void* const* operands);

}  // namespace emulator
