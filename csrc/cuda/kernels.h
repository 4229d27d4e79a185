// What the main kernels take, and the generated table of their variants. Free of CUDA headers.
#pragma once

#include <vector>

#include "common/params.h"

namespace sdpa::cuda {

constexpr int kWarpSize = 32;
constexpr int kBlockSide = 16;  // Tiles are made of square blocks of this side: one ldmatrix.x4.
constexpr int kChunk = 8;       // The 16-bit elements in one 128-bit access.

// Positions within a sequence are 32-bit. Below this, the sum of two cannot overflow.
constexpr int kLongestSequence = (1 << 30) - 1024;

// Likewise the distance between the rows that one thread loads, which are at most 64 apart.
constexpr int kLongestRowStride = 1 << 24;

// What only the variants with options can do. A kernel learns that one is on from the same bits
// that chose the variant, so no call can reach a variant that would ignore one.
enum Option : uint32_t {
  kAnyScale = 1 << 0,  // One that cannot be folded into the exponent.
  kSoftcap = 1 << 1,
  kAlibi = 1 << 2,
  kDropout = 1 << 3,
  kRemainders = 1 << 4,  // What rounding takes off the weights multiplies V too.
};

// How a call is dealt to thread blocks: (sequence, run of heads, tile, split), the last fastest.
// The heads of a run share one key head and one value head.
struct Plan {
  int runs = 0;
  int heads_per_run = 1;
  int tiles = 0;
  int splits = 1;
  int key_group = 1, value_group = 1;  // Query heads for each key head, and each value head.
  float scale = 1, softcap = 0, scale_over_softcap = 0, keep_scale = 1;
  uint32_t options = 0;
};

// With several splits, the results in `params` are scratch, with split s at batch entry
// `batch * splits + s`.
struct ForwardArguments {
  ForwardParams params;
  Plan plan;
};

// What backward needs to know about one query row.
struct alignas(16) RowTerms {
  float row_max;    // 0 for an empty row,
  float log2_sum;   // and +inf, so that its weights vanish.
  float delta;      // sum(out * grad_out) - grad_lse
  float grad_sink;  // This row's share.
};

// The float32 sums of dQ, in the order of the registers that add to them, so that a warp's atomic
// adds fill whole cache lines: (copy, batch, head, 16 rows, 8 columns, 4 registers, lane).
struct QuerySums {
  float* data = nullptr;
  int copies = 1;      // In deterministic mode, one for each block that shares a head.
  int64_t strips = 0;  // Of 16 rows, in one head. Each packed sequence starts a new one.
  int64_t copy_stride = 0;
};

// `params.grad_key` and `params.grad_value` have one head for each run.
struct BackwardArguments {
  BackwardParams params;
  Plan plan;
  RowTerms* row_terms = nullptr;  // (batch, head, row)
  QuerySums query_sums;
};

template <class Arguments>
struct Kernel {
  void (*entry)(Arguments);
  Dtype dtype;
  int head_dim;
  bool has_options;
  int query_tile, key_tile;
  int threads, shared_bytes;
};

using ForwardKernel = Kernel<ForwardArguments>;
using BackwardKernel = Kernel<BackwardArguments>;

// Of the kernels that suit a call, those with larger tiles come first.
struct KernelTable {
  std::vector<ForwardKernel> prefill, decode;
  std::vector<BackwardKernel> backward;
};

const KernelTable& compiled_kernels();

}  // namespace sdpa::cuda
