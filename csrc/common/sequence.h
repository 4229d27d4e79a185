// One sequence of a call, whether dense, packed, cached or paged: where its rows and keys lie in
// the tensors, and which of its keys each row sees.
#pragma once

#include "common/params.h"
#include "common/range.h"

namespace sdpa {

// A place along the first and third dimensions of the key and value tensors.
struct Slot {
  int64_t batch;
  int64_t row;
};

struct Sequence {
  int64_t index;
  int64_t query_batch, first_row, rows;
  int64_t key_batch, first_key, keys;
  const int32_t* pages;  // Null unless paged.
  int64_t page_size;
  int64_t diagonal;  // Row i sits at key position i + diagonal.
  int64_t left, right;

  Sequence() = default;

  SDPA_HOST_DEVICE Sequence(const ForwardParams& params, int64_t sequence) {
    const SequenceTables& tables = params.tables;
    index = query_batch = key_batch = sequence;
    first_row = first_key = 0;
    rows = params.rows;
    keys = page_size = params.keys;
    pages = nullptr;

    if (tables.cu_seqlens_q) {
      query_batch = 0;
      first_row = tables.cu_seqlens_q[index];
      rows = tables.cu_seqlens_q[index + 1] - first_row;
    }
    if (tables.cache_index) key_batch = tables.cache_index[index];
    if (tables.block_table) {
      pages = tables.block_table + index * tables.pages_per_sequence;
      keys = tables.pages_per_sequence * page_size;
    }
    if (tables.cu_seqlens_k) {
      key_batch = 0;
      first_key = pages ? 0 : tables.cu_seqlens_k[index];
      keys = int64_t{tables.cu_seqlens_k[index + 1]} - tables.cu_seqlens_k[index];
    }
    if (tables.key_ends) keys = tables.key_ends[index];
    if (tables.key_starts) {
      first_key += tables.key_starts[index];
      keys -= tables.key_starts[index];
    }
    diagonal = params.window.diagonal + (params.window.bottom_right ? keys - rows : 0);
    left = params.window.left;
    right = params.window.right;
  }

  SDPA_HOST_DEVICE Slot slot(int64_t key) const {
    const int64_t place = first_key + key;
    if (pages) return {pages[place / page_size], place % page_size};
    return {key_batch, place};
  }

  // How many keys, from this one on, lie at even strides in memory.
  SDPA_HOST_DEVICE int64_t run_length(int64_t key) const {
    return pages ? page_size - (first_key + key) % page_size : keys - key;
  }

  // The keys that some row of the range sees. All others are skipped.
  SDPA_HOST_DEVICE Range keys_seen_by_any(Range row_range) const {
    if (row_range.empty()) return {};
    return Range{row_range.begin - left, row_range.end + right}.shifted(diagonal).intersect(
        {0, keys});
  }

  // The keys that every row of the range sees. These need no masking.
  SDPA_HOST_DEVICE Range keys_seen_by_all(Range row_range) const {
    return Range{row_range.end - 1 - left, row_range.begin + 1 + right}.shifted(diagonal).intersect(
        {0, keys});
  }

  // The rows that see some key of the range.
  SDPA_HOST_DEVICE Range rows_seeing_any(Range key_range) const {
    if (key_range.empty()) return {};
    return Range{key_range.begin - right, key_range.end + left}.shifted(-diagonal).intersect(
        {0, rows});
  }
};

}  // namespace sdpa
