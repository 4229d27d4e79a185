#include "bindings/sequences.h"

#include "common/sequence.h"

namespace sdpa::bindings {
namespace {

void check_offsets(const char* name, const int32_t* offsets, int64_t sequences, int64_t limit,
                   const char* unit) {
  SDPA_CHECK(offsets[0] >= 0, name, " must not be negative, got ", name, "[0] = ", offsets[0]);
  for (int64_t i = 0; i < sequences; ++i) {
    SDPA_CHECK(offsets[i] <= offsets[i + 1], name, " must not decrease, got ", name, "[", i,
               "] = ", offsets[i], " and then ", offsets[i + 1]);
  }
  SDPA_CHECK(offsets[sequences] <= limit, name, " must end within the ", limit, " ", unit, ", got ",
             offsets[sequences]);
}

// Checks what Sequence's constructor takes on trust.
void check_key_slots(const ForwardParams& params, int64_t i) {
  const SequenceTables& tables = params.tables;
  int64_t slots = params.keys * (tables.block_table ? tables.pages_per_sequence : 1);
  if (tables.cu_seqlens_k) {
    const int64_t length = tables.cu_seqlens_k[i + 1] - tables.cu_seqlens_k[i];
    SDPA_CHECK(length <= slots, "cu_seqlens_k gives sequence ", i, " a length of ", length,
               ", but block_table has room for ", slots, " keys");
    slots = length;
  }
  const int64_t end = tables.key_ends ? tables.key_ends[i] : slots;
  SDPA_CHECK(0 <= end && end <= slots, "key_ends[", i, "], the sequence's length (cache_seqlens),",
             " must be between 0 and its capacity ", slots, ", got ", end);
  const int64_t start = tables.key_starts ? tables.key_starts[i] : 0;
  SDPA_CHECK(0 <= start && start <= end, "key_starts[", i, "], the sequence's left padding",
             " (cache_leftpad), must be between 0 and its length ", end, ", got ", start);
  if (tables.cache_index) {
    SDPA_CHECK(0 <= tables.cache_index[i] && tables.cache_index[i] < params.key_batches,
               "cache_index[", i, "] (cache_batch_idx) must be one of the cache's ",
               params.key_batches, " entries, got ", tables.cache_index[i]);
  }
}

void check_pages(const ForwardParams& params, const Sequence& sequence, Range keys) {
  const Range pages = keys.shifted(sequence.first_key).tiles(sequence.page_size);
  for (int64_t i = pages.begin; i < pages.end; ++i) {
    SDPA_CHECK(0 <= sequence.pages[i] && sequence.pages[i] < params.key_batches, "block_table[",
               sequence.index, ", ", i, "] must be one of the cache's ", params.key_batches,
               " pages, got ", sequence.pages[i]);
  }
}

}  // namespace

const int32_t* TableReader::read(const char* name, const OptionalTensor& table, int64_t& size) {
  if (!table) return nullptr;
  const Argument argument(name, *table, 1, neighbour_);
  if (size < 0) size = argument.sizes[0];
  argument.check_shape({size}, "that fits the number of sequences");
  return contents(argument);
}

const int32_t* TableReader::read(const char* name, const OptionalTensor& table, int64_t& rows,
                                 int64_t& columns) {
  if (!table) return nullptr;
  const Argument argument(name, *table, 2, neighbour_);
  if (rows < 0) rows = argument.sizes[0];
  if (columns < 0) columns = argument.sizes[1];
  argument.check_shape({rows, columns}, "(sequences, pages per sequence)");
  return contents(argument);
}

const int32_t* TableReader::contents(const Argument& table) {
  table.check_dtype({ScalarType::Int});
  // An empty tensor has no address, but must not pass for an absent one.
  static constexpr int32_t kNothing = 0;
  if (table.tensor.numel() == 0) return &kNothing;
  const Tensor& dense = table.tensor.is_contiguous()
                            ? table.tensor
                            : copies_.emplace_back(torch::stable::contiguous(table.tensor));
  return static_cast<const int32_t*>(dense.const_data_ptr());
}

void check_table_values(ForwardParams& params, std::optional<int64_t> last_keys) {
  const SequenceTables& tables = params.tables;
  if (tables.cu_seqlens_q) {
    check_offsets("cu_seqlens_q", tables.cu_seqlens_q, params.sequences, params.rows, "query rows");
  }
  if (tables.cu_seqlens_k) {
    const int64_t limit = tables.block_table ? INT32_MAX : params.keys;
    check_offsets("cu_seqlens_k", tables.cu_seqlens_k, params.sequences, limit, "keys");
  }
  int64_t max_rows = 0, max_keys = 0;
  for (int64_t i = 0; i < params.sequences; ++i) {
    check_key_slots(params, i);
    const Sequence sequence(params, i);
    if (sequence.pages) {
      check_pages(params, sequence,
                  last_keys ? Range{larger(sequence.keys - *last_keys, 0), sequence.keys}
                            : sequence.keys_seen_by_any({0, sequence.rows}));
    }
    max_rows = larger(max_rows, sequence.rows);
    max_keys = larger(max_keys, sequence.keys);
  }
  SDPA_CHECK(!tables.cu_seqlens_q || max_rows <= params.max_rows, "max_rows (max_seqlen_q) is ",
             params.max_rows, ", but cu_seqlens_q has a sequence of ", max_rows, " rows");
  SDPA_CHECK(!tables.cu_seqlens_k || max_keys <= params.max_keys, "max_keys (max_seqlen_k) is ",
             params.max_keys, ", but cu_seqlens_k has a sequence of ", max_keys, " keys");
  params.max_rows = max_rows;
  params.max_keys = max_keys;
}

}  // namespace sdpa::bindings
