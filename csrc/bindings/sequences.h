// The int32 tensors that place sequences in the query, key and value tensors.
#pragma once

#include <vector>

#include "bindings/tensors.h"

namespace sdpa::bindings {

// Reads table arguments, and keeps alive the contiguous copies of any that are strided.
class TableReader {
 public:
  explicit TableReader(const Argument& neighbour) : neighbour_(neighbour) {}

  // Null for an absent table. A size of -1 is free, and is replaced by the tensor's.
  const int32_t* read(const char* name, const OptionalTensor& table, int64_t& size);
  const int32_t* read(const char* name, const OptionalTensor& table, int64_t& rows,
                      int64_t& columns);

 private:
  const int32_t* contents(const Argument& table);

  const Argument& neighbour_;
  std::vector<Tensor> copies_;
};

// For tables in host memory: checks every offset, length, index and page number that a kernel
// will use, and tightens max_rows and max_keys to the true maxima. Of the parameters it reads the
// tables, sequences, rows, keys, key_batches and those two bounds.
// Only the pages in some row's window must exist, or else those of each sequence's `last_keys`.
void check_table_values(ForwardParams& params, std::optional<int64_t> last_keys = {});

}  // namespace sdpa::bindings
