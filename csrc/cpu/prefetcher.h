// Brings rows that a kernel will soon need into the L2 cache while it multiplies.
//
// Models hand over (batch, length, heads, dim) views, in which each row of a head lies on another
// memory page. Hardware prefetchers stop at page ends, so without this, short sequences spend over
// a third of their time waiting in the packing loops.
#pragma once

#include "cpu/buffer.h"
#include "cpu/packing.h"

namespace sdpa::cpu::SDPA_ISA {

class Prefetcher {
 public:
  // The latest request is served first. Requests are hints: any may be dropped.
  void request(const TensorRows& wanted) {
    const TensorView& tensor = wanted.tensor;
    if (count_ == kCapacity || tensor.column_stride != 1 || wanted.rows.empty()) return;
    const int64_t size = element_bytes(tensor.dtype);
    const int64_t offset = wanted.batch * tensor.batch_stride + wanted.head * tensor.head_stride +
                           wanted.rows.begin * tensor.row_stride + wanted.first_column;
    requests_[count_++] = {reinterpret_cast<uintptr_t>(tensor.data) + offset * size,
                           tensor.row_stride * size, wanted.columns * size,
                           tensor.row_stride ? wanted.rows.size() : 1};
  }

  void forget() { count_ = 0; }

  // A fetch stalls the products once the core has too many under way. The more panels share each
  // key, the more time there is to fetch it.
  void pace_for(int64_t panels) { steps_per_line_log2_ = panels >= 8 ? 3 : panels >= 4 ? 2 : 1; }

  // Fetches what goes with this many steps of a register tile.
  SDPA_INLINE void keep_pace(int64_t steps) { advance(steps >> steps_per_line_log2_); }

  // Fetches about this many cache lines.
  SDPA_INLINE void advance(int64_t lines) {
    if (count_ == 0) return;
    Request& request = requests_[count_ - 1];
    do {
      const uintptr_t end = request.row + request.row_bytes;
      for (uintptr_t line = request.row & -kCacheLine; line < end; line += kCacheLine, --lines) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
      request.row += request.stride;
    } while (--request.rows > 0 && lines > 0);
    if (request.rows == 0) --count_;
  }

 private:
  static constexpr int kCapacity = 64;

  struct Request {
    uintptr_t row;
    int64_t stride, row_bytes, rows;
  };

  Request requests_[kCapacity];
  int count_ = 0, steps_per_line_log2_ = 1;
};

}  // namespace sdpa::cpu::SDPA_ISA
