// The host cannot read sequence tables that live on the device, so the kernels check them.
#pragma once

#include "common/sequence.h"
#include "cuda/thread.cuh"

namespace sdpa::cuda {

// Its rows always lie within the query tensor. Its keys may be read only if it is sound.
struct CheckedSequence : Sequence {
  bool is_sound;

  CUTE_DEVICE CheckedSequence(const ForwardParams& params, int sequence)
      : Sequence(params, sequence) {
    const Range owned = Range{0, rows}.shifted(first_row).intersect({0, params.rows});
    is_sound = rows == owned.size() && rows <= params.max_rows && has_sound_keys(params);
    first_row = smaller(owned.begin, params.rows);
    rows = owned.size();
  }

  // Whether the pages of these keys all exist. The whole block must call it.
  CUTE_DEVICE bool has_sound_pages(const ForwardParams& params, Range key_range) const {
    const Range entries = key_range.shifted(first_key).tiles(page_size);
    bool is_bad = false;
    for (int64_t i = entries.begin + threadIdx.x; i < entries.end; i += blockDim.x) {
      is_bad |= pages[i] < 0 || pages[i] >= params.key_batches;
    }
    return !__syncthreads_or(is_bad);
  }

 private:
  CUTE_DEVICE bool has_sound_keys(const ForwardParams& params) const {
    const SequenceTables& tables = params.tables;
    int64_t slots = params.keys * (pages ? tables.pages_per_sequence : 1);
    if (tables.cu_seqlens_k) {
      const int64_t begin = tables.cu_seqlens_k[index], end = tables.cu_seqlens_k[index + 1];
      if (begin < 0 || (pages ? end - begin : end) > slots) return false;
      slots = end - begin;
    }
    const int64_t start = tables.key_starts ? tables.key_starts[index] : 0;
    return 0 <= start && 0 <= keys && start + keys <= slots && keys <= params.max_keys &&
           (pages || (0 <= key_batch && key_batch < params.key_batches));
  }
};

}  // namespace sdpa::cuda
